"""Reads a finished job's output back, and pairs it with the rows of an input in memory."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from beam_llm.connectors.files.formats import format_of
from beam_llm.connectors.files.sink import FileSink
from beam_llm.connectors.files.writers import FORMULA
from beam_llm.connectors.locations import Cloud, open_source
from beam_llm.connectors.memory import MemorySource
from beam_llm.connectors.pandas_types import to_pandas
from beam_llm.connectors.sample import SampledSource
from beam_llm.core import progress
from beam_llm.core.arrow import dump_json, fit_arrow, json_as_string, to_values
from beam_llm.core.block import Block
from beam_llm.core.errors import JobError
from beam_llm.core.options import InputOptions
from beam_llm.job.validate import SinkValidator

if TYPE_CHECKING:
    from beam_llm.job.pipeline import BatchJob


@dataclass(frozen=True)
class Result:
    location: str
    beam_options: Mapping[str, Any]
    config: dict[str, Any]
    job: "BatchJob | None"
    """None if a template's launcher built it. Text files are then read as any input is."""
    frame: Any
    """The input, if that was a pandas or Polars frame."""

    def to_arrow(self, max_blocks: int | None = None) -> pa.Table:
        return self._read(max_blocks)[0]

    def to_pandas(self, max_blocks: int | None = None) -> Any:
        import pandas

        table, positions = self._read(max_blocks)
        if positions is None or not isinstance(self.frame, pandas.DataFrame):
            return to_pandas(table)
        # The frame's own columns keep their labels and dtypes, and its index stays an index.
        labels = {str(label): label for label in self.frame.columns}
        own = self.frame.iloc[positions][[labels[name] for name in table.column_names if name in labels]]
        return pandas.concat([own, to_pandas(table.select(self._added())).set_axis(own.index)], axis=1)

    def to_polars(self) -> Any:
        import polars

        table, positions = self._read(None)
        result = polars.DataFrame(table.cast(pa.schema(json_as_string(pa.struct(table.schema)))))
        if positions is None or not isinstance(self.frame, polars.DataFrame):
            return result
        own = (column for column in self.frame if column.name in set(result.columns) - set(self._added()))
        return result.with_columns(column.gather(positions) for column in own)

    def _read(self, max_blocks: int | None) -> tuple[pa.Table, list[int] | None]:
        """The rows, and their positions in the input if that is in memory."""
        schema, batches = self._output()
        source = self.job and self.job.source
        whole = source.source if isinstance(source, SampledSource) else source
        if not (self.job and isinstance(whole, MemorySource)):
            return pa.Table.from_batches(itertools.islice(batches, max_blocks), schema), None
        job, added = self.job, self._added()
        blocks = list(itertools.islice(job.source.blocks(job.limit), max_blocks))
        positions = list(range(sum(map(len, blocks)))) if whole is source else whole.positions(blocks)
        names = list(job.workload.pk_columns)
        # Ids are hashed before values are fitted to Arrow, as in the job.
        keys = [] if names else _keys(pa.table({"id": list(_row_ids(job, blocks))}))
        kept = pa.schema(field for field in job.commit.write.schema if field.name not in added)
        own = pa.Table.from_batches((_to_batch(block, kept) for block in blocks), kept)
        if names:
            keys = _keys(own.select(names).cast(pa.schema(map(schema.field, names)), safe=False))
        answers = self._find(keys, names or [f"{added[0]}_row_id"], schema, batches).select(added)
        return pa.table(own.columns + answers.columns, own.column_names + answers.column_names), positions

    def _find(
        self, keys: list[bytes], names: list[str], schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> pa.Table:
        """The output's row for each key. It may hold other jobs' rows too."""
        wanted, parts = set(keys), []
        found: list[bytes] = []
        for batch in batches:
            present = _keys(batch.select(names))
            parts.append(batch.filter(pa.array([key in wanted for key in present], pa.bool_())))
            found += filter(wanted.__contains__, present)
        last = {key: index for index, key in enumerate(found)}
        if missing := sum(key not in last for key in keys):
            raise JobError(f"{self.location} lacks {missing:,} of the job's rows. Has it been written since?")
        if len(found) > len(keys):
            progress.warn(
                f"{self.location} has some of the job's rows more than once, and the last that was read is "
                "given. Unless the output is one file, that may be an earlier job's answer."
            )
        return pa.Table.from_batches(parts, schema).take(pa.array(map(last.get, keys), pa.int64()))

    def _output(self) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Text files get the job's own types back. The result lines of a batch file have other columns."""
        location, options = self.location, {}
        if self.job and "output_table" in self.config:
            sink, write = self.job.commit.sink, self.job.commit.write
            location = sink.identity()  # The working folder may have changed.
            is_text = isinstance(sink, FileSink) and format_of(location) not in (None, "parquet")
            # A retry with no input knows only the columns that it writes.
            has_input = not self.config.keys().isdisjoint(("input_source", "input_query"))
            if is_text and has_input and self.config.get("input_format") != "openai_batch":
                delimiter = {"csv": ",", "tsv": "\t"}.get(format_of(location) or "")
                options = {"input_schema": write.schema, "encoding": "utf-8", "csv_delimiter": delimiter}
        source = open_source(location, InputOptions.parse(**options), Cloud.of(self.beam_options), (), "")
        batches = map(self._checked, source.blocks(), itertools.repeat(source.schema))
        return source.schema, map(self._from_cells, batches) if options.get("csv_delimiter") else batches

    def _checked(self, block: Block, schema: pa.Schema) -> pa.RecordBatch:
        for error in filter(None, block.errors):
            raise JobError(f"the output cannot be read back: {error.message}")
        return _to_batch(block, schema)

    def _from_cells(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Undoes `escape_formulas`. In the job's own columns, an empty cell is null."""
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, column in columns.items():
            if column.type == pa.string() and self.config["escape_formulas"]:
                column = pc.replace_substring_regex(column, f"^'({FORMULA.pattern})", r"\1")
            if column.type == pa.string() and name in self._added():
                column = pc.if_else(pc.equal(column, ""), None, column)
            columns[name] = column
        return pa.record_batch(columns, batch.schema)

    def _added(self) -> list[str]:
        assert self.job
        workload, names = self.job.workload, self.job.commit.write.schema.names
        fields = [field.name for task in workload.tasks for field in workload.fields(task)]
        return names[names.index(fields[0]) :]  # A merge's fingerprints follow them.


def _row_ids(job: "BatchJob", blocks: Iterable[Block]) -> Iterator[str]:
    """As the job made them. Identical rows are numbered in the input's order here."""
    validator = SinkValidator(job.commit.sink, job.commit.write, job.workload)
    seen: Counter[str | None] = Counter()
    for block in blocks:
        for row_id in job.workload.identify(validator.validate_input(block)).ids:
            yield f"{row_id}-{seen[row_id]}"
            seen[row_id] += 1


def _to_batch(block: Block, schema: pa.Schema) -> pa.RecordBatch:
    """A value that Arrow cannot hold, such as a lone surrogate, becomes null."""
    for values in filter(None, block.objects):
        fit_arrow(values, schema)
    return block.to_arrow(schema)


def _keys(table: pa.Table | pa.RecordBatch) -> list[bytes]:
    return [dump_json(list(row.values())) for row in to_values(table)]
