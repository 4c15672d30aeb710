"""Every option of a job."""

import os
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveFloat, model_validator

from beam_llm.connectors.pubsub_names import is_pubsub
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import InputOptions, Location, Names, Options, option
from beam_llm.dataflow.options import GPU_OPTIONS, DataflowOptions
from beam_llm.tasks.spec import GenerateSpec

if TYPE_CHECKING:
    from beam_llm.tasks.base import Task

_LOCAL_RUNNERS = ("direct", "fnapi")
LAUNCH_OPTIONS = ("runner", "wait", "template")
"""These say how a job is launched, and so mean nothing inside a template."""
NO_OUTPUT = "(no output)"
"""Stands for `output_table=None` in `run_inference`. The command and the templates require an output."""
STREAM_ONLY = ("window_secs", "max_batch_duration_secs")


class JobOptions(Options):
    title = "Job"

    input_source: Any = option(
        None, "The table to read: files, `delta:PATH`, `catalog.schema.table` or `project:dataset.table`."
    )
    output_table: Location = option(..., "The table to write, named as `input_source` is.")
    table_operation: Literal["overwrite", "append", "merge"] = option(
        "overwrite", "What to do with the rows there. `merge` sends and writes only new and changed rows."
    )
    retry_errors: bool = option(
        False, "Send only the rows that are error rows in the output, and replace them."
    )
    partition_by: Names = option((), "The columns to partition a Parquet, Delta or BigQuery output by.")
    escape_formulas: bool = option(True, "CSV and TSV: put `'` before text that a spreadsheet would run.")
    window_secs: PositiveFloat = option(60.0, "Streams: how often a Delta output commits.")
    run_id: str | None = option(None, "Names the run's commit. One name never commits twice.", min_length=1)
    max_error_rate: float | None = option(
        None,
        "The share of error rows that fails the job. If not given: all rows, or over 10 and 5%.",
        ge=0,
        le=1,
    )
    report: Location | None = option(
        None, "A file to write the summary to: JSON, or a page if it ends in `.html`."
    )
    runner: str = option("DirectRunner", "Beam's runner.")
    wait: bool | None = option(None, "Wait for the job's end. The default, except for remote jobs in Python.")


class EstimateOptions(Options):
    """What `try` and `preview` take besides a job's options."""

    title = "Try"

    estimate: bool = option(False, "Time the engine on more rows, and tell the whole job's tokens and hours.")
    hourly_cost: PositiveFloat | None = option(None, "The engine's price an hour, for the estimate's cost.")

    @model_validator(mode="after")
    def _check_estimate(self) -> Self:
        if not self.estimate:
            self.refuse("hourly_cost", because="without estimate")
        return self


class JobSpec(DataflowOptions, JobOptions, GenerateSpec, InputOptions):
    @model_validator(mode="before")
    @classmethod
    def _template_means_dataflow(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"runner": "DataflowRunner", **values} if "template" in values else values

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        self.at_most_one("input_source", "input_query")
        if self.retries_output:
            self.refuse(*InputOptions.model_fields, because="without an input")
        elif not self.given("input_source", "input_query"):
            raise ConfigurationError("input_source: is required, unless there is an input_query")
        if self.table_operation == "merge" and not self.pk_column and not self.is_stream:
            raise ConfigurationError('table_operation="merge" matches rows by their key. Give pk_column.')
        if not self.is_stream:
            self.refuse("window_secs", because="in a batch job, which commits once")
        else:
            self.refuse("escape_formulas", because="in a stream, which writes no CSV or TSV")
            self.refuse("retry_errors", because="in a stream, which only appends")
        if self.is_openai_batch and self.retries_output:
            raise ConfigurationError("retry_errors needs the batch file too. Give it as input_source.")
        if self.output_table == NO_OUTPUT:
            if self.is_stream or not self.is_local:
                raise ConfigurationError("output_table: is required, except for a local batch job")
            self.refuse(
                "table_operation", "partition_by", "run_id", "retry_errors", because="without output_table"
            )
        if not self.is_on_dataflow:
            self.refuse(*DataflowOptions.model_fields, because='unless runner is "DataflowRunner"')
        if self.endpoint:
            self.refuse(*GPU_OPTIONS, because="with endpoint, whose servers are already running")
        if self.flex_start and self.reservation:
            raise ConfigurationError("flex_start and reservation exclude each other. Give one of them.")
        return self

    @property
    def is_stream(self) -> bool:
        return is_pubsub(self.input_source)

    @property
    def merges(self) -> bool:
        """A retry is a merge too, of the rows that had failed."""
        return self.table_operation == "merge" or self.retry_errors

    @property
    def retries_output(self) -> bool:
        """Whether the rows to retry are read from the output alone."""
        return self.retry_errors and not self.given("input_source", "input_query")

    @property
    def is_local(self) -> bool:
        return self.runner.casefold().removesuffix("runner") in _LOCAL_RUNNERS

    @property
    def is_on_dataflow(self) -> bool:
        return self.runner.rpartition(".")[2].casefold().removesuffix("runner") == "dataflow"

    @property
    def is_openai_batch(self) -> bool:
        return self.input_format == "openai_batch"

    def tasks(self, *, typed: bool) -> "list[Task]":
        if not self.is_openai_batch:
            return super().tasks(typed=typed)
        from beam_llm.tasks.openai_batch import BatchTask

        return [BatchTask(self)]

    def machine(self) -> str:
        return self.gpu_type if self.is_on_dataflow else super().machine()

    def printable(self) -> dict[str, Any]:
        """Every option that has a value, as JSON data. Those that may hold secrets show only their keys."""
        shown: dict[str, Any] = {}
        for name, value in self:
            if name in DataflowOptions.model_fields and not self.is_on_dataflow:
                continue
            if name in ("env_vars", "vllm_server_kwargs") and value:
                shown[name] = dict.fromkeys(value, "(hidden)")
            elif name == "input_source" and value is not None:
                shown[name] = str(value) if isinstance(value, str | os.PathLike) else "(in memory)"
            elif value is not None and not (name == "output_table" and value == NO_OUTPUT):
                shown[name] = _as_json(value)
        return shown


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
