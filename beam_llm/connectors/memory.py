"""A table in memory as a job's input."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from beam_llm.connectors.base import Source
from beam_llm.connectors.files.shapes import Leaf, Shape, arrow_type, resolve_nulls, widen
from beam_llm.connectors.pandas_types import pandas_as_text
from beam_llm.core.arrow import CONVERSION_ERRORS, row_schema
from beam_llm.core.block import Block, to_blocks
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.hashing import content_hash
from beam_llm.core.row import Row

_NAME = "the in-memory table"


class MemorySource(Source):
    """The rows of a list of dicts, or of a pandas, Polars, Spark or other table that converts to Arrow.

    The table travels inside the pipeline's graph, so it suits local runs.
    """

    def __init__(self, table: Any) -> None:
        self.name = _NAME
        self._table: pa.Table | list[dict[str, Any]]
        if _is_pandas(table):
            table = _from_pandas(table)
        if isinstance(table, list | tuple):
            self.schema, self._table = _from_dicts(table)
        else:
            self._table = _to_arrow(table)
            self.schema = self._table.schema

    def splits(self, limit: int | None) -> Iterator[Block]:
        table = self._table[:limit]
        if isinstance(table, list):
            yield from to_blocks(map(Row, table), self.schema)
            return
        start = 0
        for batch in table.to_batches():
            yield from Block.from_arrow(batch, _NAME, start)
            start += batch.num_rows

    def read_split(self, split: Block) -> list[Block]:
        return [split]

    def positions(self, picked: Iterable[Block]) -> list[int]:
        """Where in the table some of its rows are, which must be in the table's order."""
        table = enumerate(content_hash(row) for block in self.blocks() for row in block.values())
        hashes = (content_hash(row) for block in picked for row in block.values())
        return [next(position for position, each in table if each == wanted) for wanted in hashes]

    def estimate_rows(self, row_bytes: float) -> int:
        return len(self._table)

    def identity(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update("".join(map(content_hash, block.values())).encode())
        return digest.hexdigest()

    def version(self) -> str:
        return ""  # Its identity is its content.

    def places(self) -> Sequence[str]:
        return ()


def _is_pandas(table: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(table, pandas.DataFrame)


def _from_pandas(frame: Any) -> pa.Table | list[dict[str, Any]]:
    """The frame with its index as columns if that has names, and as dicts if Arrow cannot take it."""
    if frame.columns.nlevels > 1:
        raise ConfigurationError(
            f'the columns of {_NAME} have several levels. Give each one name: frame.columns.map("_".join).'
        )
    if names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(names)
    frame = frame.rename(columns=str)
    row_schema(pa.schema([(name, pa.null()) for name in frame.columns]), _NAME)
    try:
        return pa.Table.from_pandas(frame, preserve_index=False)
    except CONVERSION_ERRORS:
        return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _to_arrow(table: Any) -> pa.Table:
    if type(table).__name__ == "Series":
        raise ConfigurationError('the input is one column, not a table. Give series.to_frame("prompt").')
    for method in ("toArrow", "to_arrow"):
        if callable(convert := getattr(table, method, None)):
            table = convert()
            break
    if not (hasattr(table, "__arrow_c_stream__") or isinstance(table, Mapping)):
        raise ConfigurationError(
            f"the input is a {type(table).__name__}, not a table. Give a location, a list of dicts, or a "
            "pandas, Arrow, Polars or Spark table. Collect a lazy one first."
        )
    try:
        # Views are cut loose from their buffers, which every block would otherwise carry whole.
        table = pandas_as_text(pa.table(table))
        return table.cast(row_schema(table.schema, _NAME))
    except ConfigurationError:
        raise
    except CONVERSION_ERRORS as error:
        raise ConfigurationError(f"the input does not convert to an Arrow table: {error}") from None


def _from_dicts(rows: Sequence[Any]) -> tuple[pa.Schema, list[dict[str, Any]]]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise ConfigurationError(
                f'row {number} of {_NAME} is not a dict of columns by name, such as {{"prompt": "..."}}.'
            )
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: _column(name, [row.get(name) for row in rows]) for name in names}
    schema = pa.schema([(name, type_) for name, (type_, _) in columns.items()])
    return schema, [{name: values[i] for name, (_, values) in columns.items()} for i in range(len(rows))]


def _column(name: str, values: list[Any]) -> tuple[pa.DataType, list[Any]]:
    """A type and its values: as a JSON file would give them or, if they are richer, as Arrow does."""
    if all(map(_is_json, values)):
        shape: Shape = None
        for value in values:
            shape = widen(shape, value)
        return arrow_type(resolve_nulls(shape, Leaf.TEXT)), values
    try:
        array = pa.array(values)
        return array.type, array.to_pylist()
    except CONVERSION_ERRORS as error:
        raise ConfigurationError(
            f'column "{name}" of {_NAME} has no single type ({error}). Convert it, for example to text.'
        ) from None


def _is_json(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    return value is None or type(value) in (str, int, float, bool)
