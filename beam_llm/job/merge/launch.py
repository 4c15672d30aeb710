"""The launch checks of a merge, of `retry_errors`, and of an append that has keys."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from beam_llm.connectors.base import Sink, Source, StoredRows, Write
from beam_llm.connectors.locations import Cloud, is_csv, open_source
from beam_llm.connectors.merge import Merge
from beam_llm.core import progress
from beam_llm.core.block import Block, ReadLog
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import InputOptions
from beam_llm.inference.workload import Workload
from beam_llm.job.merge.workload import MergeWorkload
from beam_llm.job.spec import JobSpec

_ROW_ID = re.compile(r"([0-9a-f]{32})-\d+")


def as_merge(spec: JobSpec, source: Source, workload: Workload, write: Write) -> tuple[Workload, Write]:
    """Both as they are, unless the job merges or retries."""
    if not spec.merges:
        return workload, write
    merging = _merging(spec, workload)
    own, added = write.schema.names, {answer.fingerprint.casefold() for answer in merging.merge.answers}
    if clash := next((name for name in own if name.casefold() in added), None):
        raise ConfigurationError(
            f'the job already has a column "{clash}", which is the name of an answer\'s fingerprint. '
            "Give the answer another name, or leave that column out of keep_columns."
        )
    for field in (field for field in write.schema if field.name in workload.pk_columns):
        if pa.types.is_nested(field.type) or pa.types.is_floating(field.type) or field.type == pa.json_():
            raise ConfigurationError(
                f'rows cannot be matched by "{field.name}", which is {field.type}. '
                "Make that column text or an integer, as with input_schema."
            )
    # An input column is the row's own, even if it is named as an answer's could be.
    inputs = set(own).difference(field.name for task in workload.tasks for field in workload.fields(task))
    answers = [
        dataclasses.replace(answer, columns=tuple(name for name in answer.columns if name not in inputs))
        for answer in merging.merge.answers
    ]
    merge = dataclasses.replace(merging.merge, answers=tuple(answers))
    schema = merging.output_schema(source.schema)
    return merging, dataclasses.replace(write, schema=schema, operation="merge", merge=merge)


def _merging(spec: JobSpec, workload: Workload) -> MergeWorkload:
    same = {field.name: getattr(workload, field.name) for field in dataclasses.fields(Workload)}
    is_merge = spec.table_operation == "merge"
    return MergeWorkload(**same, only_errors=spec.retry_errors, writes_fingerprints=is_merge)


def open_stored(sink: Sink, write: Write, workload: Workload) -> StoredRows | None:
    """What the job needs to read of its output, if anything."""
    if merge := write.merge:
        return _open_for_merge(sink, merge, workload)
    if write.operation == "append" and workload.pk_columns:
        try:
            stored = sink.stored(workload.pk_columns)
            return stored if stored and {*workload.pk_columns} <= {*stored.source.schema.names} else None
        except Exception as error:  # Each kind of table has errors of its own.
            warn_unchecked(error)
    return None


def warn_unchecked(error: Exception) -> None:
    progress.warn(f"Could not check whether the append repeats keys ({error})")


def _open_for_merge(sink: Sink, merge: Merge, workload: Workload) -> StoredRows | None:
    if not (stored := sink.stored(merge.columns)):
        if merge.only_errors:
            raise ConfigurationError(f"{sink.name} has no rows to retry. Run the job without retry_errors.")
        return None
    names = stored.source.schema.names
    needed = [*(answer.error for answer in merge.answers if merge.only_errors), *merge.keys]
    if missing := next((name for name in needed if name not in names), None):
        if missing in workload.pk_columns:
            cure = "Name its own key in pk_column, or write to another table"
        elif missing in merge.keys:
            cure = "Give the pk_column of the job that wrote it"
        else:
            cure = "Give the output_column or the prompts of the job that wrote it"
        raise ConfigurationError(f'{sink.name} has no column "{missing}". {cure}.')
    return stored


def output_as_input(spec: JobSpec, workload: Workload, cloud: Cloud) -> tuple[Source, Workload]:
    """For `retry_errors` with no input. Only answers are written, so the rows' own values are left alone."""
    if is_csv(spec.output_table):
        raise ConfigurationError(
            f"{spec.output_table} keeps no types, so its rows cannot make prompts. Give the input too."
        )
    workload = dataclasses.replace(workload, keep_columns=workload.pk_columns)
    wanted = list(workload.input_columns())
    table = open_source(spec.output_table, InputOptions.parse(), cloud, wanted, spec.prompt_column)
    source = _OwnColumns(table, _merging(spec, workload).merge, has_keys=bool(workload.pk_columns))
    try:
        workload.check_columns(source.schema.names, table.name)
    except ConfigurationError as error:
        raise ConfigurationError(
            f"{error}. If the output does not keep it, give the job's input too."
        ) from None
    return source, workload


class _OwnColumns(Source):
    """An output's rows as its input had them, under the ids that they have there."""

    def __init__(self, table: Source, merge: Merge, *, has_keys: bool) -> None:
        self._table, self._merge, self._row_id = table, merge, None if has_keys else merge.keys[0]
        added = {self._row_id}.union(*(answer.columns for answer in merge.answers))
        self.name, self.schema = table.name, pa.schema(f for f in table.schema if f.name not in added)

    def identity(self) -> str:
        return self._table.identity()

    def version(self) -> str | None:
        return self._table.version()

    def places(self) -> Sequence[str]:
        return ()

    def splits(self, limit: int | None) -> Iterable[Any]:
        return self._table.splits(limit)

    def read_split(self, split: Any) -> Iterator[Block]:
        for block in self._table.read_split(split):
            if self._row_id:
                found = (_ROW_ID.fullmatch(str(text)) for text in block.column(self._row_id))
                block.ids = [each[1] if each else None for each in found]
            errors = zip(*(block.column(answer.error) for answer in self._merge.answers), strict=True)
            # The output may not have the value that such a row failed for.
            whole = [i for i, own in enumerate(errors) if not any(map(_is_invalid_input, own))]
            rows = block.select(self.schema.names).take(whole)
            if len(rows) < len(block):
                rows.log = ReadLog(
                    notes={"rows that failed with invalid_input are retried only from an input"}
                )
            yield rows


def _is_invalid_input(error: Any) -> bool:
    return str(error).startswith("invalid_input:")
