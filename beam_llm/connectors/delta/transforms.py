"""Delta tables as collections of dicts, for any Beam pipeline."""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms import trigger
from apache_beam.transforms.window import GlobalWindows, IntervalWindow

from beam_llm.connectors.base import Staged, Write
from beam_llm.connectors.delta.sink import DeltaSink
from beam_llm.connectors.delta.source import DeltaSource
from beam_llm.connectors.delta.table import TablePath, arrow_schema, open_table
from beam_llm.connectors.delta.writer import WriteFiles
from beam_llm.core.block import BLOCK_BYTES, Block, row_size
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.row import Row


class ReadFromDelta(beam.PTransform):
    """Reads a Delta table as dicts, in parallel by file.

    Args:
        path: The table's folder, local or `gs://`.
        version: The version to read. By default the latest when the transform is made.
        columns: The columns to read. By default all.
    """

    def __init__(
        self, path: TablePath, *, version: int | None = None, columns: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self._source = DeltaSource(path, version=version, columns=columns)

    @property
    def schema(self) -> pa.Schema:
        """The columns that are read."""
        return self._source.schema

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return begin | self._source.read() | "ToDicts" >> beam.FlatMap(_to_dicts)


class WriteToDelta(beam.PTransform):
    """Writes dicts to a Delta table, atomically and exactly once. Gives each commit's count of rows.

    A bounded collection in the global window is one commit. In append mode, any other is a commit
    for each window and pane. A row that does not fit the schema fails the pipeline.

    Args:
        path: The table's folder, local or `gs://`. The table is created if there is none.
        schema: The rows' Arrow schema. By default the existing table's.
        mode: `overwrite` replaces the rows and the schema.
        partition_by: The partition columns of a new table. An existing one keeps its own.
        run_id: Names the write, so that running the pipeline again commits nothing twice.
    """

    def __init__(
        self,
        path: TablePath,
        schema: pa.Schema | None = None,
        *,
        mode: Literal["append", "overwrite"] = "append",
        partition_by: str | Sequence[str] = (),
        run_id: str | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("append", "overwrite"):
            raise ConfigurationError(f'mode must be "append" or "overwrite", not "{mode}".')
        self._sink = DeltaSink(path)
        if schema is None:
            if (table := open_table(self._sink.root)) is None:
                raise ConfigurationError(f"{self._sink.name} does not exist. Give a schema to create it.")
            schema = arrow_schema(table)
        elif not isinstance(schema, pa.Schema):
            raise ConfigurationError(f"schema must be a pyarrow.Schema, not {type(schema).__name__}.")
        columns = (partition_by,) if isinstance(partition_by, str) else tuple(partition_by)
        self._write = Write(schema, mode, run_id or "", uuid.uuid4().hex, columns)
        self._sink.check(self._write)

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        if self._write.operation == "overwrite":
            if not rows.is_bounded:
                raise ConfigurationError('a stream never ends, so it cannot overwrite. Use mode="append".')
            rows = rows | "OneWindow" >> beam.WindowInto(GlobalWindows())
        elif rows.windowing.accumulation_mode == trigger.AccumulationMode.ACCUMULATING:
            raise ConfigurationError(
                "accumulating panes would write rows twice. Use AccumulationMode.DISCARDING."
            )
        whole = bool(rows.is_bounded and rows.windowing.is_default())
        # Drawn by a worker, since every run of a template shares what the launcher draws.
        attempt = beam.pvalue.AsSingleton(
            rows.pipeline
            | "Start" >> beam.Impulse()
            | "DrawAttempt" >> beam.Map(lambda _: uuid.uuid4().hex)
            | "FixAttempt" >> beam.Reshuffle()
        )
        layout = self._sink.layout(self._write)
        gather = beam.CombineGlobally(beam.combiners.ToListCombineFn())
        return (
            rows
            | "Fit" >> beam.Map(_to_row, self._sink, self._write, frozenset(self._write.schema.names))
            | "GatherRows"
            >> beam.BatchElements(BLOCK_BYTES, BLOCK_BYTES, element_size_fn=row_size, record_metrics=False)
            | "ToBlocks" >> beam.Map(lambda run: Block.from_rows(run))
            | "WriteFiles" >> beam.ParDo(WriteFiles(self._sink.root, layout), attempt)
            | "Gather" >> (gather if whole else gather.without_defaults())
            | "NamePanes" >> beam.Map(_name_pane, whole)
            # Reshuffle allows no lateness, so in its own window a late pane would be dropped.
            | "LeaveWindows" >> beam.WindowInto(GlobalWindows())
            # A retried commit must get the same files under the same name.
            | "FixPanes" >> beam.Reshuffle()
            | "Commit" >> beam.Map(_commit, self._sink, self._write, attempt)
        )


def _to_dicts(block: Block) -> Iterable[dict[str, Any]]:
    for error in filter(None, block.errors):
        raise error
    return block.values()


def _to_row(element: Any, sink: DeltaSink, write: Write, columns: frozenset[str]) -> Row:
    if not isinstance(element, Mapping):
        raise TypeError(f"WriteToDelta takes dicts, not {type(element).__name__}.")
    values = dict(element)
    for name in values.keys() - columns:
        raise RowError(
            "invalid_input", f'the schema has no column "{name}".{did_you_mean(str(name), columns)}'
        )
    for name, reason in sink.fit(values, write).items():
        raise RowError("invalid_input", f'column "{name}": {reason}')
    return Row(values)


def _name_pane(
    staged: list[Staged],
    whole: bool,
    window: Any = beam.DoFn.WindowParam,
    pane: Any = beam.DoFn.PaneInfoParam,
) -> tuple[str, list[Staged]]:
    """What the pane adds to the run's token. Nothing, if it is the whole collection."""
    span = f"{window.start.micros}-{window.end.micros}" if isinstance(window, IntervalWindow) else "global"
    return "" if whole else f"/{span}/{pane.index}", staged


def _commit(named: tuple[str, list[Staged]], sink: DeltaSink, write: Write, attempt: str) -> int:
    pane, staged = named
    write_pane = dataclasses.replace(write, token=(write.token or attempt) + pane)
    if staged or not pane:
        sink.commit(staged, write_pane)
    # With several panes, other files may still be waiting for their commits.
    if not pane:
        sink.clean_up(dataclasses.replace(write_pane, attempt=attempt))
    return sum(file.rows for file in staged)
