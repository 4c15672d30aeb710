"""A job on Dataflow, which any process can follow or cancel by its id."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError, JobError
from beam_llm.core.paths import cache_home
from beam_llm.core.progress import METRICS_NAMESPACE, Progress
from beam_llm.dataflow.service import Service
from beam_llm.job.handle import ENDED, InferenceRun
from beam_llm.job.remote import progress_of

FOLDER_OPTION = "beam_llm_run_folder"
"""The job carries this among its options. It names the folder that holds the next two."""
CONFIG = "config.json"
REPORT = "report.json"

_STATUSES = {
    **dict.fromkeys(["UNKNOWN", "STOPPED", "QUEUED", "PENDING"], "QUEUED"),
    **dict.fromkeys(["DONE", "DRAINED", "UPDATED"], "DONE"),
    "FAILED": "FAILED",
    "CANCELLED": "CANCELLED",
}
_JOB_ID = re.compile(r"\d{4}-\d\d-\d\d_[\d_]+-\d+")
_OUR_ERROR = re.compile(r"beam_llm\.core\.errors\.(\w+): (.*?)\s*(?:\[while running|\n\n|\Z)", re.DOTALL)
_MESSAGES_SHOWN = 5
_MESSAGE_CHARS = 2000


class DataflowRun(InferenceRun):
    def __init__(self, service: Service, job_id: str, config: dict[str, Any], folder: str | None) -> None:
        self.job_id = job_id
        self.url = service.url(job_id)
        self.config = config
        self._service = service
        self._folder = folder
        self._state: str | None = None
        self._report: dict[str, Any] | None = None

    @classmethod
    def launched(cls, service: Service, job_id: str, config: dict[str, Any], folder: str) -> Self:
        """Notes where the job is, so that on this machine its id is enough to find it again."""
        note = {**dataclasses.asdict(service), FOLDER_OPTION: folder}
        with suppress(OSError):  # The job has started, and the caller must get its handle.
            storage.write(str(_note(job_id)), json.dumps(note).encode())
        return cls(service, job_id, config, folder)

    @classmethod
    def attach(cls, job_id: str, beam_options: Mapping[str, Any]) -> Self:
        if not _JOB_ID.fullmatch(job_id):
            raise ConfigurationError(
                f'"{job_id}" is not the id of a local or a Dataflow job. '
                "Give one like local-20260131-120000-1a2b3c or 2026-01-31_12_00_00-123456789."
            )
        noted = json.loads(_note(job_id).read_text()) if _note(job_id).exists() else {}
        service = Service.of({**noted, **beam_options})
        job = service.job(job_id, whole=True)
        carried = (job.environment.sdk_pipeline_options or {}).get("options") or {}
        folder = noted.get(FOLDER_OPTION) or carried.get(FOLDER_OPTION)
        run = cls(service, job_id, {}, folder)
        run.config = run._stored(CONFIG)
        return run

    @property
    def status(self) -> str:
        if self._report is None:
            job = self._service.job(self.job_id, is_new=self._state is None)
            # A state that this client is too old to name is a bare number.
            self._state = getattr(job.current_state, "name", "").removeprefix("JOB_STATE_")
            status = _STATUSES.get(self._state, "RUNNING")
            if status not in ENDED:
                return status
            self._report = self._final_report(status)
        return str(self._report["status"])

    def cancel(self) -> None:
        """Returns once Dataflow has the request. Stopping the workers takes it some minutes."""
        if self.is_complete() or self._state == "CANCELLING":
            return
        try:
            self._service.cancel(self.job_id)
        except ConfigurationError:
            if not self.is_complete():  # It may have ended meanwhile.
                raise

    def progress(self) -> Progress:
        status = self.status
        progress = Progress("Waiting for Dataflow to start the job" if status == "QUEUED" else "")
        if status != "QUEUED":
            with suppress(ConfigurationError):  # A job that never started may have no metrics.
                progress = progress_of(self._service.counters(self.job_id, METRICS_NAMESPACE))
        if self._state in ("CANCELLING", "DRAINING", "PAUSING", "PAUSED"):
            progress.status = self._state.capitalize()
        if status not in ENDED:  # A stockout, or a bundle that will be retried.
            progress.warnings = _condensed(self._service.errors(self.job_id))
        return progress

    def report(self) -> dict[str, Any]:
        if (status := self.status) not in ENDED:
            raise JobError(f"Job {self.job_id} is {status.lower()}. It has a report once it has ended.")
        return dict(self._report or {})

    def _final_report(self, status: str) -> dict[str, Any]:
        self.config = self._stored(CONFIG) or self.config  # A template's launcher has filled it in.
        known = {"model_name": self.model_name, "output_table": self.output_table, "job_id": self.job_id}
        # What the job itself wrote comes first: one that was cancelled just after its commit is done.
        report = {"status": status, **known, **self._stored(REPORT)}
        if report["status"] == "FAILED" and "error" not in report:
            messages = self._service.errors(self.job_id)
            kinds = {found[1] for found in map(_OUR_ERROR.search, messages) if found}
            report["error"] = "\n".join(_condensed(messages)) or "The job failed, and left no message."
            report["error_kind"] = "configuration" if "ConfigurationError" in kinds else "job"
        return report

    def _stored(self, name: str) -> dict[str, Any]:
        path = f"{self._folder}/{name}"
        try:
            return json.loads(storage.read(path)) if self._folder and storage.exists(path) else {}
        except Exception as error:  # Each file system has errors of its own.
            raise JobError(f"cannot read {path} ({error}). Check your access to that bucket.") from None


def _condensed(messages: Sequence[str]) -> list[str]:
    """Each failure once, though Dataflow tells of every try. Our own errors lose their tracebacks."""
    texts = []
    for message in messages:
        ours, text = _OUR_ERROR.search(message), message.strip()
        half = _MESSAGE_CHARS // 2
        texts.append(
            ours[2] if ours else text if len(text) <= 2 * half else f"{text[:half]}\n...\n{text[-half:]}"
        )
    return list(dict.fromkeys(texts))[-_MESSAGES_SHOWN:]


def _note(job_id: str) -> Path:
    return cache_home() / "runs" / f"{job_id}.json"
