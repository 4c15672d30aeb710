"""Blocks of rows, which are the elements of a pipeline."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import pyarrow as pa

from beam_llm.core.arrow import CONVERSION_ERRORS, to_array, to_list, to_rows
from beam_llm.core.errors import RowError
from beam_llm.core.row import Row

T = TypeVar("T")
Place = tuple[int, Any]
"""An element's timestamp in microseconds, and its window or None for the global one."""

BLOCK_ROWS = 1024
BLOCK_BYTES = 4 << 20
OVERFLOW = "_overflow"
"""The column for what fits no other. Its name grows by `_` until it is free."""
_EXACT_TYPES = {pa.string(): str, pa.int64(): int, pa.bool_(): bool, pa.float64(): float}
# Arrow holds years, durations and JSON text that Python cannot read.
_MAY_NOT_CONVERT = re.compile("time|date|duration|json")


class Overflow(dict[str, Any]):
    """A row's values that the schema did not foresee, by the name of the column that they belong to."""


@dataclass
class ReadLog:
    """What a reader has to tell the job's report."""

    skipped: Counter[str] = field(default_factory=Counter)
    """The lines that were not rows, by kind."""
    notes: set[str] = field(default_factory=set)


@dataclass
class Block:
    """Rows in Arrow columns, with what Arrow cannot hold in lists that have an item for each row.

    Attributes:
        arrays: The columns. Rows without a schema, as `Generate` and streams have them, use none.
        objects: The values that Arrow would refuse or change: a lone surrogate, an integer in a
            float column, JSON that lacks some of a struct's keys. They take precedence over `arrays`.
        errors: Why a row has failed.
        ids: What identifies a row, once that is known.
        places: Where a row was in its stream or windowed collection.
        log: From the reader. A block that has one may have no rows.
    """

    arrays: dict[str, pa.Array]
    objects: list[dict[str, Any] | None]
    errors: list[RowError | None]
    ids: list[str | None]
    places: list[Place | None]
    log: ReadLog | None = field(default=None, kw_only=True)
    _values: list[dict[str, Any]] | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def from_rows(cls, rows: Sequence[Row], schema: pa.Schema | None = None) -> Self:
        block = cls.from_values([row.values for row in rows], [row.error for row in rows], schema)
        block.ids = [row.id for row in rows]
        return block

    @classmethod
    def from_values(
        cls,
        values: list[dict[str, Any]],
        errors: list[RowError | None],
        schema: pa.Schema | None,
        log: ReadLog | None = None,
    ) -> Self:
        arrays, objects = _split(schema or (), [[row.get(f.name) for row in values] for f in schema or ()])
        nulls = [None] * len(values)
        objects = objects if arrays and values else list(values)
        block = cls(arrays, objects, errors, [*nulls], [*nulls], log=log)
        block._values = values
        return block

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch, source: str, first_row: int = 0) -> Iterator[Self]:
        """The batch in blocks of a bounded size. A value that Python cannot read fails its own row."""
        step = block_rows(batch.num_rows, batch.nbytes)
        doubtful = [field.name for field in batch.schema if _MAY_NOT_CONVERT.search(str(field.type))]
        for start in range(0, batch.num_rows, step):
            part = batch.slice(start, step)
            try:
                part.validate(full=True)
                for name in doubtful:
                    to_list(part[name])
            except CONVERSION_ERRORS:
                yield cls.from_rows(to_rows(part, source, first_row + start), part.schema)
            else:
                arrays, nulls = dict(zip(part.schema.names, part.columns, strict=True)), [None] * len(part)
                yield cls(arrays, [*nulls], [*nulls], [*nulls], [*nulls])

    @classmethod
    def concat(cls, blocks: Sequence[Self]) -> Self:
        """The blocks must have the same columns."""
        if len(blocks) == 1:
            return blocks[0]
        arrays = {name: pa.concat_arrays([b.arrays[name] for b in blocks]) for name in blocks[0].arrays}
        lists = zip(*(block._lists() for block in blocks), strict=True)
        return cls(arrays, *(list(itertools.chain.from_iterable(parts)) for parts in lists))

    def __len__(self) -> int:
        return len(self.errors)

    @property
    def nbytes(self) -> int:
        """The size of its Arrow columns."""
        return sum(array.nbytes for array in self.arrays.values())

    def values(self, columns: Collection[str] | None = None) -> list[dict[str, Any]]:
        """A dict for each row, with every column or with at least `columns`. Do not change them."""
        if self._values is not None:
            return self._values
        names = [name for name in self.arrays if columns is None or name in columns]
        cells = (
            zip(*(to_list(self.arrays[name]) for name in names), strict=True) if names else [()] * len(self)
        )
        rows = [dict(zip(names, each, strict=True)) for each in cells]
        for row, objects in zip(rows, self.objects, strict=True):
            if objects:
                row.update(objects)
        if columns is None:
            self._values = rows
        return rows

    def column(self, name: str) -> list[Any]:
        """One column's values. Null where a row lacks it."""
        cells = to_list(self.arrays[name]) if name in self.arrays else [None] * len(self)
        if not any(map(operator.contains, filter(None, self.objects), itertools.repeat(name))):
            return cells
        return [own.get(name, cell) if own else cell for own, cell in zip(self.objects, cells, strict=True)]

    def rows(self) -> list[Row]:
        return list(map(Row, self.values(), self.errors, self.ids))

    def to_arrow(self, schema: pa.Schema) -> pa.RecordBatch:
        """Its `objects` must have passed `fit_arrow`. A column that it lacks is null."""
        in_objects = set().union(*filter(None, self.objects))
        columns = []
        for name, type_ in zip(schema.names, schema.types, strict=True):
            array = self.arrays.get(name)
            is_ready = array is not None and name not in in_objects and array.type == type_
            columns.append(array if is_ready else to_array(self.column(name), type_))
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def take(self, indices: Sequence[int]) -> Self:
        positions = pa.array(indices, pa.int64())
        arrays = {name: array.take(positions) for name, array in self.arrays.items()}
        return type(self)(arrays, *([items[index] for index in indices] for items in self._lists()))

    def select(self, columns: Sequence[str]) -> Self:
        """Only these columns, in this order. One that a row lacks is null."""
        arrays = {name: self.arrays[name] for name in columns if name in self.arrays}
        objects = [
            {name: own.get(name) for name in columns if name in own or name not in arrays} or None
            for own in (each or {} for each in self.objects)
        ]
        return replace(self, arrays=arrays, objects=objects)

    def append_columns(self, fields: Sequence[pa.Field], columns: Sequence[Any]) -> Self:
        """Each column is an Arrow array or a list."""
        arrays, added = _split(fields, columns, use_arrow=bool(self.arrays))
        objects = [{**a, **b} if a and b else a or b for a, b in zip(self.objects, added, strict=True)]
        return replace(self, arrays=self.arrays | arrays, objects=objects)

    def with_changes(self, changes: Mapping[int, Row]) -> Self:
        """A copy in which the rows at these positions have the given values and errors."""
        objects, errors = list(self.objects), list(self.errors)
        for index, row in changes.items():
            objects[index], errors[index] = {**(objects[index] or {}), **row.values}, row.error
        return replace(self, objects=objects, errors=errors)

    def restored(self) -> Self:
        """The rows as the input has them, for requests: each value of an `Overflow` is in its own column."""
        changes = {
            index: Row(extra, self.errors[index])
            for name in self.arrays
            if name.startswith(OVERFLOW)
            for index, own in enumerate(self.objects)
            if own and isinstance(extra := own.get(name), Overflow)
        }
        return self.with_changes(changes) if changes else self

    def _lists(self) -> tuple[list[Any], ...]:
        return self.objects, self.errors, self.ids, self.places

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled directly, a slice of an array would carry the buffers of the whole.
        stream = pa.BufferOutputStream()
        if self.arrays:
            batch = pa.record_batch(self.arrays)
            with pa.ipc.new_stream(stream, batch.schema) as writer:
                writer.write_batch(batch)
        return _unpickle, (stream.getvalue(), self.log, *self._lists())


def block_rows(rows: int, size: int) -> int:
    """How many rows make a block, if `rows` of them take `size` bytes."""
    return max(1, min(BLOCK_ROWS, rows * BLOCK_BYTES // max(size, 1)))


def row_size(row: Row) -> int:
    """A row's share of `BLOCK_BYTES`, as far as a quick look tells."""
    size = sum([len(value) for value in row.values.values() if type(value) in (str, bytes)])
    return max(size, BLOCK_BYTES // BLOCK_ROWS)


def to_blocks(rows: Iterable[Row], schema: pa.Schema | None) -> Iterator[Block]:
    return (Block.from_rows(run, schema) for run in batched(rows, row_size, BLOCK_BYTES))


def batched(items: Iterable[T], size_of: Callable[[T], float], limit: float) -> Iterator[list[T]]:
    """Consecutive runs of `items`, each of which ends once its sizes add up to `limit`."""
    run, size = [], 0.0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= limit:
            yield run
            run, size = [], 0.0
    if run:
        yield run


def _unpickle(stream: pa.Buffer, log: ReadLog | None, *lists: list[Any]) -> Block:
    if not stream.size:
        return Block({}, *lists, log=log)
    batch = pa.ipc.open_stream(stream).read_next_batch()
    return Block(dict(zip(batch.schema.names, batch.columns, strict=True)), *lists, log=log)


def _split(
    fields: Iterable[pa.Field], columns: Sequence[Any], use_arrow: bool = True
) -> tuple[dict[str, pa.Array], list[dict[str, Any] | None]]:
    """The columns as a block's `arrays` and `objects`."""
    arrays: dict[str, pa.Array] = {}
    objects: list[dict[str, Any]] = [{} for _ in range(len(columns[0]))] if columns else []
    for each, column in zip(fields, columns, strict=True):
        name, is_array = each.name, isinstance(column, pa.Array)
        if not use_arrow:
            for own, value in zip(objects, to_list(column) if is_array else column, strict=True):
                own[name] = value
        elif (array := column if is_array else _exact_array(column, each.type)) is not None:
            arrays[name] = array
        else:
            arrays[name] = pa.nulls(len(column), each.type)
            for own, value in zip(objects, column, strict=True):
                if value is not None:
                    own[name] = value
    return arrays, [own or None for own in objects]


def _exact_array(values: list[Any], type_: pa.DataType) -> pa.Array | None:
    """The values in Arrow, if they would all come back as they are."""
    if set(map(type, values)) <= {_EXACT_TYPES.get(type_), type(None)} and type_ in _EXACT_TYPES:
        try:
            return pa.array(values, type_)
        except (UnicodeEncodeError, OverflowError):
            pass
    return None
