"""A batch job's launch checks. They come before the pipeline starts, and so before a GPU is paid for."""

import dataclasses
import os
import time
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from beam_llm.connectors.base import Sink, Source, Write
from beam_llm.connectors.locations import (
    Cloud,
    is_csv,
    is_one_parquet_file,
    open_sink,
    open_source,
    register_output,
)
from beam_llm.connectors.sample import SampledSource
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.hashing import content_hash
from beam_llm.core.options import BatchingOptions, EngineOptions
from beam_llm.core.progress import monitor_for, warn
from beam_llm.dataflow.options import DataflowOptions
from beam_llm.engine.locate import find_vllm
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.field_orders import field_orders, keep_orders, order_fields
from beam_llm.inference.packing import Packer
from beam_llm.inference.workload import Workload
from beam_llm.job.commit import CommitContext, overwrite_refused
from beam_llm.job.execute import SPILL_FOLDER
from beam_llm.job.merge.launch import as_merge, open_stored, output_as_input
from beam_llm.job.openai_batch import reading_options, with_result_lines
from beam_llm.job.report import report_file
from beam_llm.job.resume import RunRecord, default_checkpoint, trial_marker
from beam_llm.job.spec import LAUNCH_OPTIONS, NO_OUTPUT, JobSpec
from beam_llm.job.tally import RowSum, content_sum
from beam_llm.job.validate import SinkValidator
from beam_llm.tasks.generate import GenerateTask
from beam_llm.tasks.prompts import Prompter

if TYPE_CHECKING:
    from beam_llm.job.pipeline import BatchJob

# One thread keeps the engine busy. More are only for waiting on remote storage.
_THREADS_FOR_REMOTE_STORAGE = 8
# These say where and how a job runs. What of them changes answers is in the name of the run's record.
_LEAVE_OUTPUT_ALONE = {
    *(*EngineOptions.model_fields, *BatchingOptions.model_fields, *DataflowOptions.model_fields),
    *(*LAUNCH_OPTIONS, "input_source", "output_table", "checkpoint_path", "report", "table_operation"),
} - {"max_model_len"}


def open_input(spec: JobSpec, beam_options: Mapping[str, Any]) -> tuple[Source, Workload]:
    """The input and what will be done with it, checked against each other. Writes nothing."""
    workload = Workload.of(spec, bounded=True, typed=True)
    if spec.retries_output:
        return output_as_input(spec, workload, Cloud.of(beam_options))
    read = {name for task in workload.tasks for name in task.input_columns()}
    text_column = read.pop() if len(read) == 1 else spec.prompt_column
    wanted = list(workload.input_columns())
    options = reading_options(spec) if spec.is_openai_batch else spec
    source = open_source(spec.input_source, options, Cloud.of(beam_options), wanted, text_column)
    if source.schema.names:  # An empty file of JSON has none.
        workload.check_columns(source.schema.names, source.name)
    workload.check_clashes(source.schema.names)
    if spec.sample:
        source = SampledSource(source, spec)
    return source, workload.with_partitions(field.name for field in source.partitions)


def checkpoint_root(spec: JobSpec, beam_options: Mapping[str, Any], source: Source, sink: Sink) -> str:
    if spec.checkpoint_path:
        return storage.absolute(spec.checkpoint_path)
    # A trial has a folder of its own, since its success must not remove an unfinished run's answers.
    names = (source.identity(), spec.model_name, sink.identity(), bool(spec.limit))
    return default_checkpoint(beam_options.get("temp_location"), *names)


def with_field_orders(spec: JobSpec, source: Source, workload: Workload, root: str | None) -> Workload:
    """Writes nothing."""

    def choose(prompter: Prompter) -> tuple[str, ...]:
        from beam_llm.job.field_order import choose_order  # It loads Jinja, which many jobs do without.

        # A trial's order stays in a named checkpoint, so it has to suit the whole table.
        return choose_order(source, None if spec.checkpoint_path else spec.limit, workload, prompter)

    return order_fields(workload, root, choose)


def prepare_batch(
    spec: JobSpec, beam_options: Mapping[str, Any], own_report: str, local_folder: str | None
) -> "BatchJob":
    """Raises `ConfigurationError`. `local_folder` is that of a local run."""
    from beam_llm.job.pipeline import BatchJob  # It loads Beam, which `plan` and `preview` do without.

    started, attempt = time.time(), uuid.uuid4().hex
    if spec.is_local and not spec.endpoint:
        find_vllm(spec.vllm_executable)
    if not is_csv(spec.output_table):
        spec.refuse("escape_formulas", because="unless the output is CSV or TSV")
    if spec.output_table == NO_OUTPUT:
        from beam_llm.connectors.files.kept import KeptResult

        sink: Sink = KeptResult(str(local_folder))
        spec = spec.model_copy(update={"output_table": sink.name})
    else:
        sink = open_sink(
            spec.output_table,
            Cloud.of(beam_options),
            escape_formulas=spec.escape_formulas,
            partition_by=spec.partition_by,
        )
    if spec.is_openai_batch:
        spec, sink = with_result_lines(spec, sink)
    source, workload = open_input(spec, beam_options)
    engine = workload.tasks[0].engine
    if (
        not spec.is_local
        and not (spec.max_rows or spec.partition_by)
        and is_one_parquet_file(spec.output_table)
    ):
        warn("One worker will rewrite all rows as one Parquet file. For a large job, write out-*.parquet.")
    if clash := next(filter(sink.replaces, source.places()), None):
        raise ConfigurationError(
            f"the output {sink.name} is also the input ({clash}). Choose another output."
        )

    root = checkpoint_root(spec, beam_options, source, sink)
    # Another prompt or model is another run, even with one checkpoint and one output.
    names = (*(spec.prompts or [spec.output_column]), *map(sorted, field_orders(workload).values()))
    request = (engine.answer_key, *(task.identity for task in workload.tasks), *names, spec.limit)
    request += tuple(adapter.identity for adapter in engine.adapters)
    operation = "retry" if spec.retry_errors else spec.table_operation
    record = RunRecord.find(root, source.identity(), sink.identity(), operation, *request)
    write = Write(
        workload.output_schema(source.schema), spec.table_operation, attempt, attempt, spec.partition_by
    )
    workload, write = as_merge(spec, source, workload, write)
    workload, write = _check_output(sink, write, source, workload)
    validator = SinkValidator(sink, write, workload)
    record = record.resume(attempt, source.version(), lambda: _read_digest(source, spec.limit, validator))
    settings = _settings(spec, workload, write)
    token, is_committed = _find_token(spec, record, sink, write, settings)
    write = dataclasses.replace(write, token=token)

    marker = trial_marker(beam_options.get("temp_location"), sink.identity())
    guards_rows = not (is_committed or write.merge or spec.given("table_operation")) and sink.has_rows()
    if (
        guards_rows
        and spec.max_rows
        and not (storage.exists(marker) and storage.read(marker).decode() == sink.version())
    ):
        cause = " and ".join(spec.given("limit", "sample"))
        raise overwrite_refused(sink, f"only {spec.max_rows} rows, because of {cause}")
    stored = None if is_committed else open_stored(sink, write, workload)
    if not is_committed:
        workload = with_field_orders(spec, source, workload, root)
    if spec.report:
        _check_report(storage.absolute(spec.report), source, sink)
    try:
        if spec.checkpoint_path and not storage.exists(root):  # Its parents may be the output's too.
            storage.make_private_folder(root)
        record.save()
    except Exception as error:  # Each file system has errors of its own.
        raise ConfigurationError(
            f"cannot write the checkpoint {record.path} ({error}). Choose another checkpoint_path."
        ) from None
    order_files = keep_orders(workload, root) if not is_committed else ()

    facts = {
        "model_name": spec.model_name,
        "model_identity": engine.model_identity,
        "input_source": source.name,
        "output_table": spec.output_table,
        "table_operation": spec.table_operation,
        "run_id": token,
        "checkpoint_path": root,
        "run_record": record.path,
        "started": started,
    }
    if engine.adapters:
        facts["adapters"] = {adapter.name: adapter.identity for adapter in engine.adapters}
    if order_files:
        facts["field_order"] = field_orders(workload)
    context = CommitContext(
        sink,
        write,
        Checkpoint(root, attempt, bool(spec.checkpoint_path), record.attempts if spec.retry_errors else ()),
        bool(spec.checkpoint_path),
        record,
        spec.max_error_rate,
        guards_rows,
        is_committed,
        (own_report, *([storage.absolute(spec.report)] if spec.report else [])),
        facts,
        monitor_for(local_folder),
        settings,
        trial_marker=marker if spec.max_rows and write.operation == "overwrite" else None,
        is_awaited=bool(spec.wait),
        order_files=order_files,
    )
    if local_folder is None:
        if not beam_options.get("dry_run"):
            register_output(sink, write)
        return BatchJob(source, spec.limit, workload, context, Packer(), None, stored)
    is_remote = not all(map(os.path.isabs, (*source.places(), root)))
    threads = beam_options.get("direct_num_workers", _THREADS_FOR_REMOTE_STORAGE if is_remote else 1)
    packer = Packer(f"{local_folder}/{SPILL_FOLDER}")
    return BatchJob(source, spec.limit, workload, context, packer, threads, stored)


def _check_output(sink: Sink, write: Write, source: Source, workload: Workload) -> tuple[Workload, Write]:
    """Leaves out the input's partition columns if the output takes the rows only without them."""
    try:
        sink.check(write)
    except ConfigurationError as error:
        if not workload.carried_columns or workload.keep_columns is not None:
            raise
        kept = tuple(name for name in source.schema.names if name not in workload.carried_columns)
        workload = dataclasses.replace(workload, keep_columns=kept)
        write = dataclasses.replace(write, schema=workload.output_schema(source.schema))
        try:
            sink.check(write)
        except ConfigurationError:
            raise error from None
        names = ", ".join(workload.carried_columns)
        warn(
            f"{sink.name} cannot take the columns from the input's folder names, so it does not get: {names}."
        )
    return workload, write


def _find_token(
    spec: JobSpec, record: RunRecord, sink: Sink, write: Write, settings: str
) -> tuple[str, bool]:
    """The token of this run's commit, and whether an earlier launch has made that commit."""
    if spec.run_id or write.operation == "append":
        token = spec.run_id or record.token
        may_have = bool(spec.run_id) or len(record.attempts) > 1
        return token, may_have and sink.is_committed(dataclasses.replace(write, token=token))
    # An overwrite or a merge is repeated, unless the output is still what this very job made it.
    made = record.committed
    if made and made["settings"] == settings and made["output"] == sink.version():
        return made["token"], True
    return write.attempt, False


def _settings(spec: JobSpec, workload: Workload, write: Write) -> str:
    """What shapes the output besides the input and the requests."""
    options = {name: value for name, value in spec.printable().items() if name not in _LEAVE_OUTPUT_ALONE}
    formatters = [task.output.formatter for task in workload.tasks if isinstance(task, GenerateTask)]
    return content_hash(options, str(list(write.schema)), [each and each.identity for each in formatters])


def _read_digest(source: Source, limit: int | None, validator: SinkValidator) -> str:
    blocks = map(validator.validate_input, source.blocks(limit))
    return str(sum((content_sum(block, validator.workload) for block in blocks), RowSum()))


def _check_report(path: str, source: Source, sink: Sink) -> None:
    if sink.replaces(path) or path in source.places():
        raise ConfigurationError(f"report {path} is the job's input or output. Choose another file.")
    try:
        storage.write(path, report_file(path, {"status": "RUNNING"}), private=False)
    except Exception as error:  # Each file system has errors of its own.
        raise ConfigurationError(f"report: cannot write {path} ({error}).") from None
