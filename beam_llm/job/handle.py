"""`InferenceRun`: a job that has been launched, wherever it runs."""

import abc
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from beam_llm.connectors.pubsub_names import is_pubsub
from beam_llm.core.errors import BeamLLMError, ConfigurationError, JobError
from beam_llm.core.progress import Progress
from beam_llm.job.notebook import LiveProgress, in_notebook, table_html
from beam_llm.job.resume import forget_run

if TYPE_CHECKING:
    import pyarrow as pa

    from beam_llm.job.result import Result

ENDED = frozenset({"DONE", "FAILED", "CANCELLED"})
_ROWS_SHOWN = 10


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
    # What reading the output back needs from the launch. See `Result`.
    _job: Any = None
    _frame: Any = None
    _beam_options: Mapping[str, Any] = {}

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
        live = LiveProgress() if in_notebook() and not self.is_complete() else None
        while not self.is_complete():
            if live and live.is_due():
                live.show(self.progress())
            self._pause(polling_interval or self._polling_interval)
        report = self.report()
        if live:
            live.end(report, self.progress().warnings)
        if report["status"] == "DONE":
            if "run_record" in report:  # Now that its success has been seen, the same job is a new run.
                forget_run(report["run_record"], report["run_id"])
            return report
        kind = ConfigurationError if report.get("error_kind") == "configuration" else JobError
        raise kind(report.get("error") or f"The job was {report['status'].lower()}.")

    def to_arrow(self) -> "pa.Table":
        """Waits for the job, and reads its output into memory.

        An input in memory comes back as its own rows, in its own order. Any other gives the whole
        output table as it is now, in no promised order.
        """
        return self._output().to_arrow()

    def to_pandas(self) -> Any:
        """As `to_arrow`. A pandas input keeps its index, and its columns keep their dtypes."""
        return self._output().to_pandas()

    def to_polars(self) -> Any:
        """As `to_arrow`. It needs Polars to be installed."""
        return self._output().to_polars()

    def _output(self) -> "Result":
        from beam_llm.job.result import Result

        if is_pubsub(self.config.get("input_source")):
            raise ConfigurationError(f"a stream has no last row. Read its output, {self.output_table}.")
        return Result(
            self.get_result()["output_table"], self._beam_options, self.config, self._job, self._frame
        )

    def _pause(self, secs: float) -> None:
        """Waits that long, or until the job ends if that can be seen sooner."""
        time.sleep(secs)

    def __repr__(self) -> str:
        return f"<InferenceRun {self.job_id}>"

    def _repr_html_(self) -> str | None:
        """For a notebook: a finished job's first rows. With None it shows `repr`."""
        with suppress(BeamLLMError):
            if self.status == "DONE":
                head = self._output().to_pandas(max_blocks=1).head(_ROWS_SHOWN)
                return table_html(head, f"The first rows of job {self.job_id}. to_pandas() gives them all.")
        return None
