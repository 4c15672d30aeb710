"""A job on any other Beam runner, or a local stream, followed through Beam's own result."""

import json
import threading
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from apache_beam.metrics import MetricsFilter
from apache_beam.runners import create_runner

from beam_llm.core import storage
from beam_llm.core.beam_internals import forget_metrics
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.paths import cache_home
from beam_llm.core.progress import METRICS_NAMESPACE, Progress
from beam_llm.job.commit import finish_committed
from beam_llm.job.handle import InferenceRun
from beam_llm.job.pipeline import BatchJob
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission


def launch_on_beam(spec: JobSpec, beam_options: Mapping[str, Any]) -> InferenceRun:
    """Beam's options reach the runner untouched."""
    try:
        create_runner(spec.runner)
    except (ValueError, ImportError) as error:
        raise ConfigurationError(f"runner: {error}") from None
    shared = storage.absolute(beam_options.get("temp_location") or str(cache_home()))
    report_path = f"{shared}/beam-llm-reports/{uuid.uuid4().hex}.json"
    submission = Submission.prepare(spec, {**beam_options, "runner": spec.runner}, report_path)
    job_id = beam_options.get("job_name") or f"beam-llm-{uuid.uuid4().hex[:12]}"
    if is_committed(submission):
        return CommittedRun(submission, job_id)
    run = BeamRun(submission.submit(), job_id, submission.config, report_path)
    run._job = submission.job
    return run


def is_committed(submission: Submission) -> bool:
    """Whether an earlier launch made this run's commit."""
    return isinstance(submission.job, BatchJob) and submission.job.commit.is_committed


def progress_of(counters: Counter[str]) -> Progress:
    """A job's Beam counters under the names that progress has."""
    counts = Counter(counters)
    counts["rows_answered"] = counts.pop("rows", 0)
    return Progress(counts=counts)


class CommittedRun(InferenceRun):
    """A run that had already committed. Making one cleans up and reports, and starts no job."""

    def __init__(self, submission: Submission, job_id: str) -> None:
        self.job_id = job_id
        self.url = None
        self.config, self._job = submission.config, submission.job
        finish_committed(submission.job.commit)
        self._report = json.loads(storage.read(submission.job.commit.report_paths[0]))

    @property
    def status(self) -> str:
        return "DONE"

    def cancel(self) -> None:
        pass

    def progress(self) -> Progress:
        return Progress()

    def report(self) -> dict[str, Any]:
        return {**self._report, "job_id": self.job_id}


class BeamRun(InferenceRun):
    _polling_interval = 1.0

    def __init__(self, result: Any, job_id: str, config: dict[str, Any], report_path: str | None) -> None:
        self.job_id = job_id
        self.url = None
        self.config = config
        self._result = result
        self._report_path = report_path
        self._error: Exception | None = None
        self._state: str | None = None
        # A portable runner tells why a job failed only to whoever is waiting for it.
        threading.Thread(target=self._wait, daemon=True).start()

    @property
    def status(self) -> str:
        return str(self.report()["status"])

    def cancel(self) -> None:
        if self._state is None:
            self._result.cancel()
            self._state = "CANCELLED"  # The wait for a local stream never ends.

    def progress(self) -> Progress:
        counters: Counter[str] = Counter()
        forget_metrics(self._result)
        with suppress(Exception):  # Not every runner has metrics while a job runs.
            found = self._result.metrics().query(MetricsFilter().with_namespace(METRICS_NAMESPACE))
            for counter in found["counters"]:
                counters[counter.key.metric.name] += counter.result
        return progress_of(counters)

    def report(self) -> dict[str, Any]:
        known = {"model_name": self.model_name, "output_table": self.output_table, "job_id": self.job_id}
        if self._state is None:
            return {"status": "RUNNING", **known}
        if self._report_path and storage.exists(self._report_path):
            return {**json.loads(storage.read(self._report_path)), "job_id": self.job_id}
        if self._state == "CANCELLED":
            return {"status": "CANCELLED", **known}
        if self._state in ("DONE", "DRAINED") and not self._error:
            return {"status": "DONE", **known}
        return {"status": "FAILED", **known, "error": str(self._error or f"The runner says {self._state}.")}

    def _wait(self) -> None:
        try:
            state = self._result.wait_until_finish()
        except Exception as error:
            self._error, state = error, "FAILED"
            with suppress(Exception):  # The job service may have ended with the job.
                state = self._result.state
        self._state = self._state or str(state or "DONE")
