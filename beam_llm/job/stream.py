"""A streaming job: its launch checks, and its graph. Once it runs, failures are retried."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from beam_llm.connectors.base import Write
from beam_llm.connectors.locations import Cloud, is_delta, open_stream_sink
from beam_llm.connectors.messages import MessageColumns
from beam_llm.connectors.pubsub import PubSubSource
from beam_llm.connectors.streams import StreamSink
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.row import Row
from beam_llm.engine.locate import find_vllm
from beam_llm.inference.send import close_with_pipeline
from beam_llm.inference.stream import AnswerStream
from beam_llm.inference.workload import Workload
from beam_llm.job.spec import JobSpec
from beam_llm.job.validate import SinkValidator
from beam_llm.job.worker_version import CheckWorkerVersion
from beam_llm.schemas import table_schema

# FnApiRunner cannot stream, and DirectRunner would first try to download Prism.
LOCAL_RUNNER = "BundleBasedDirectRunner"
_LOCAL_RUNNERS = ("direct", "fnapi", "bundlebaseddirect", "switchingdirect")
# An error may quote a value, and must not itself be what is dropped from a row that is too large.
_ERROR_CHARS = 2000


@dataclass(frozen=True)
class StreamJob:
    source: PubSubSource
    columns: MessageColumns
    workload: Workload
    sink: StreamSink
    write: Write
    is_local: bool

    def build(self, pipeline: beam.Pipeline) -> None:
        close_with_pipeline(pipeline, self.workload.tasks[0].engine)
        validator = SinkValidator(self.sink, self.write, self.workload)
        messages = pipeline | "Read" >> self.source.read()
        if not self.is_local:
            messages |= CheckWorkerVersion()
        refusals = (
            messages
            | "Parse" >> beam.Map(_parse, self.columns)
            | "Answer" >> AnswerStream(self.workload)
            | "Fit" >> beam.Map(_validate, self.columns, validator)
            | "Append" >> self.sink.append(self.write)
        )
        if isinstance(refusals, beam.PCollection):
            _ = refusals | "CountRefused" >> beam.Map(_count_refused, self.sink.name)


def stream_options(spec: JobSpec, beam_options: Mapping[str, Any]) -> dict[str, Any]:
    """Beam's options, with a runner that can stream."""
    runner = beam_options.get("runner") or spec.runner
    is_local = runner.casefold().removesuffix("runner") in _LOCAL_RUNNERS
    return {**beam_options, "runner": LOCAL_RUNNER if is_local else runner, "streaming": True}


def prepare_stream(spec: JobSpec, beam_options: Mapping[str, Any]) -> StreamJob:
    """Raises `ConfigurationError`. A BigQuery output is created, but only once all else is in order."""
    _refuse_unused(spec)
    source = PubSubSource(spec.input_source)
    sink = open_stream_sink(spec.output_table, Cloud.of(beam_options), spec.window_secs)
    is_local = beam_options["runner"] == LOCAL_RUNNER
    if is_local and not spec.endpoint:
        find_vllm(spec.vllm_executable)
    workload = Workload.of(spec, bounded=False, typed=True)
    columns = _columns(spec, workload)
    workload.check_clashes(columns.schema.names)
    source.check(sink.name)

    attempt = uuid.uuid4().hex
    write = Write(workload.output_schema(columns.schema), "append", attempt, attempt, spec.partition_by)
    sink.prepare(write)
    return StreamJob(source, columns, workload, sink, write, is_local)


def _refuse_unused(spec: JobSpec) -> None:
    spec.refuse(
        "limit", "sample", "max_error_rate", "report", "run_id", because="in a stream, which never ends"
    )
    spec.refuse("checkpoint_path", because="in a stream, which the runner checkpoints")
    spec.refuse(
        "input_format", "csv_delimiter", "encoding", because="with Pub/Sub, which is read as UTF-8 JSON"
    )
    if not is_delta(spec.output_table):
        spec.refuse("window_secs", because="unless the output is a Delta table")
    if spec.prefix_batching == "off":
        spec.refuse("max_batch_duration_secs", because='with prefix_batching="off", where no row waits')
    if spec.prefix_batching == "ordered":
        raise ConfigurationError('prefix_batching="ordered" needs an input that ends. Use "keyed".')
    if spec.given("table_operation") and spec.table_operation != "append":
        raise ConfigurationError("table_operation: a stream can only append. Leave it out.")


def _columns(spec: JobSpec, workload: Workload) -> MessageColumns:
    if spec.input_schema is None:
        return MessageColumns.named(workload.input_columns(), structured=workload.structured_columns())
    columns = MessageColumns(table_schema(spec.input_schema))
    workload.check_columns(columns.schema.names, "input_schema")
    return columns


def _parse(message: Any, columns: MessageColumns) -> Any:
    progress.count({"rows_read": 1})
    return columns.row(message.data or b"", message.message_id)


def _validate(row: Any, columns: MessageColumns, validator: SinkValidator) -> Any:
    values = columns.as_stored(row.values)
    for name in (f"{answer}_error" for answer in validator.answer_columns):
        values[name] = values[name] and values[name][:_ERROR_CHARS]
    return validator.validate_output(Block.from_rows([Row(values, row.error)])).rows()[0]


def _count_refused(reason: str, sink_name: str) -> None:
    progress.count({"rows_refused": 1})
    progress.warn(f"{sink_name} refused a row, which is kept in {sink_name}_refused: {reason}")
