"""`InferenceRun`: a job that has been launched, wherever it runs."""

import abc
import time
from typing import Any

from beam_llm.core.errors import ConfigurationError, JobError
from beam_llm.core.progress import Progress
from beam_llm.job.resume import forget_run

ENDED = frozenset({"DONE", "FAILED", "CANCELLED"})


class InferenceRun(abc.ABC):
    """A launched job. `run_inference` makes one.

    Attributes:
        job_id: What `beam-llm status` and `beam-llm cancel` take.
        url: Where to look at the job: a console page, or a local job's log.
        config: Every option with its value, defaults included.
    """

    job_id: str
    url: str | None
    config: dict[str, Any]
    _polling_interval = 10.0

    @property
    def model_name(self) -> str | None:
        return self.config.get("model_name")

    @property
    def output_table(self) -> str | None:
        return self.config.get("output_table")

    @property
    @abc.abstractmethod
    def status(self) -> str:
        """QUEUED, RUNNING, DONE, FAILED or CANCELLED."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Stops the job. The output stays as it was, and finished answers stay in the checkpoint."""

    @abc.abstractmethod
    def progress(self) -> Progress:
        """Rows and tokens so far."""

    @abc.abstractmethod
    def report(self) -> dict[str, Any]:
        """How the job ended. Until it has, there is little but the status."""

    def is_complete(self) -> bool:
        return self.status in ENDED

    def get_result(self, polling_interval: float | None = None) -> dict[str, Any]:
        """Waits for the job, and gives its report. Raises with the job's own messages unless it is DONE."""
        while not self.is_complete():
            self._pause(polling_interval or self._polling_interval)
        report = self.report()
        if report["status"] == "DONE":
            if "run_record" in report:  # Now that its success has been seen, the same job is a new run.
                forget_run(report["run_record"], report["run_id"])
            return report
        kind = ConfigurationError if report.get("error_kind") == "configuration" else JobError
        raise kind(report.get("error") or f"The job was {report['status'].lower()}.")

    def _pause(self, secs: float) -> None:
        """Waits that long, or until the job ends if that can be seen sooner."""
        time.sleep(secs)

    def __repr__(self) -> str:
        return f"<InferenceRun {self.job_id}>"
