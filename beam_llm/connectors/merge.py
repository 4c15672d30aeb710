"""How a merge combines staged rows with stored ones. BigQuery has the same rules in SQL."""

import datetime
import decimal
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from beam_llm.core.arrow import dump_json, json_ready
from beam_llm.core.block import Block

Key = tuple[str, ...]
Values = Mapping[str, Any]

ANSWER_DIGITS = 32
"""A fingerprint's first digits stand for what shaped the answer, and the rest for the row's own columns."""


@dataclass(frozen=True)
class Answer:
    """One task's columns, which a merge keeps or replaces together."""

    name: str
    columns: tuple[str, ...]
    """Also those that only other options make, since a replaced answer must not keep them."""

    @property
    def error(self) -> str:
        return f"{self.name}_error"

    @property
    def fingerprint(self) -> str:
        return f"{self.name}_fingerprint"

    def is_good(self, row: Values) -> bool:
        """A row in which all of them are null was never asked, as when the prompt is newer than the row."""
        return not row.get(self.error) and any(row.get(name) is not None for name in self.columns)


@dataclass(frozen=True)
class Merge:
    keys: tuple[str, ...]
    answers: tuple[Answer, ...]
    only_errors: bool = False
    """If so, a staged row updates the stored error rows that have its key, and no row is added or removed."""

    @property
    def columns(self) -> list[str]:
        """Those that tell what becomes of a row."""
        return [*self.keys, *(name for answer in self.answers for name in (answer.error, answer.fingerprint))]

    def key(self, row: Values) -> Key | None:
        """None if a part of it is null. Such a key equals no other."""
        values = [row.get(name) for name in self.keys]
        return None if None in values else tuple(map(_key_text, values))

    def has_error(self, row: Values) -> bool:
        return any(row.get(answer.error) for answer in self.answers)


def _key_text(value: Any) -> str:
    """The same for equal values, whichever type a table stores them in."""
    if type(value) in (str, int):
        return str(value)
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC)
    ready = json_ready(value)
    if isinstance(value, decimal.Decimal) and "." in ready:
        return ready.rstrip("0").rstrip(".")
    return ready if isinstance(ready, str) else dump_json(ready).decode()


class Merger:
    """Sees the staged rows, then the stored ones, then the staged ones again.

    It holds the staged keys, and those replaced rows from which a value may have to be kept.
    `names` are the staged columns.
    """

    def __init__(self, merge: Merge, names: Iterable[str], staged: Iterable[Values]) -> None:
        self._merge = merge
        self.written = frozenset(names).union(*(answer.columns for answer in merge.answers))
        """The columns that a staged row replaces. The table's others keep their values."""
        self._has_error = {key: merge.has_error(row) for row in staged if (key := merge.key(row))}
        self.held: list[Values] = []
        self._positions: dict[Key | None, list[int]] = defaultdict(list)

    def replaces(self, stored: Values) -> bool:
        merge = self._merge
        return merge.key(stored) in self._has_error and (not merge.only_errors or merge.has_error(stored))

    def hold(self, replaced: Values, columns: Iterable[str]) -> bool:
        """Adds the row, which has these `columns`, to `held` if it will be needed."""
        key = self._merge.key(replaced) or ()
        if is_needed := self._merge.only_errors or self._has_error[key] or not self.written >= set(columns):
            self._positions[key].append(len(self.held))
            self.held.append(replaced)
        return is_needed

    def needs_stored(self, staged: Values) -> bool:
        return self._merge.only_errors or self._merge.key(staged) in self._positions

    def results(self, staged: Values) -> list[tuple[int | None, frozenset[str]]]:
        """For each row to write: a position in `held`, and the columns in which `staged` replaces it."""
        merge, found = self._merge, self._positions.get(self._merge.key(staged), [])
        if not merge.only_errors:
            if not found:
                return [(None, self.written)]
            # An append may have left the key several times.
            found = [max(found, key=lambda at: sum(each.is_good(self.held[at]) for each in merge.answers))]
        return [(at, self.written - self._kept(self.held[at], staged)) for at in found]

    def _kept(self, stored: Values, staged: Values) -> set[str]:
        """An error never replaces a good answer. An answer that was not asked for again is staged as one."""
        kept: set[str] = set()
        for answer in self._merge.answers:
            if staged.get(answer.error) and answer.is_good(stored):
                old, new = (answer_digits(row.get(answer.fingerprint)) for row in (stored, staged))
                kept |= set(answer.columns) - ({answer.fingerprint} if old and old == new else set())
        return kept


def answer_digits(fingerprint: Any) -> str:
    return str(fingerprint or "")[:ANSWER_DIGITS]


class ArrowMerger:
    """A `Merger` of record batches. Values stay in Arrow. `schema` is the table's after the merge."""

    def __init__(
        self, merge: Merge, names: Iterable[str], schema: pa.Schema, staged: Iterable[pa.RecordBatch]
    ) -> None:
        self._schema = schema
        self._columns = [name for name in merge.columns if name in schema.names]
        self.rows = Merger(merge, names, (row for batch in staged for row in self.values(batch)))
        own = self.rows.written.difference(*(answer.columns for answer in merge.answers))
        self._held_names = [name for name in schema.names if name not in own]
        self._held: list[pa.RecordBatch] = []

    def values(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        return batch.select([name for name in self._columns if name in batch.schema.names]).to_pylist()

    def remaining(self, stored: pa.RecordBatch) -> pa.RecordBatch:
        """The rows that nothing replaces."""
        rows, names = self.values(stored), self._schema.names
        replaced = list(map(self.rows.replaces, rows))
        held = [at for at, row in enumerate(rows) if replaced[at] and self.rows.hold(row, names)]
        if held:
            self._held.append(part := stored.select(self._held_names).take(held))
            for name in self._held_names:  # Of the other columns, the rules only ask whether they are null.
                for at in itertools.compress(held, part[name].is_valid().to_pylist()):
                    rows[at].setdefault(name, True)
        return stored.filter(pa.array([not each for each in replaced], pa.bool_()))

    def combined(self, staged: pa.RecordBatch) -> pa.RecordBatch:
        """The rows to write, once `remaining` has seen the whole table."""
        results = [
            (at, *each) for at, row in enumerate(self.values(staged)) for each in self.rows.results(row)
        ]
        batch = staged.take(pa.array([at for at, _, _ in results], pa.int64()))
        if not self._held:
            return batch
        if len(self._held) > 1:
            self._held = [pa.concat_batches(self._held)]
        stored = self._held[0].take(pa.array([position for _, position, _ in results], pa.int64()))
        columns = dict(zip(self._schema.names, batch.columns, strict=True))
        for name in stored.schema.names:
            picks = [
                at if position is None or name in replaced else len(results) + at
                for at, (_, position, replaced) in enumerate(results)
            ]
            columns[name] = pa.concat_arrays([columns[name], stored[name]]).take(pa.array(picks, pa.int64()))
        return pa.RecordBatch.from_arrays(list(columns.values()), schema=self._schema)


def conform(columns: Mapping[str, pa.Array], rows: int, schema: pa.Schema) -> pa.RecordBatch:
    """A batch of `schema`, which is null in the columns that are not given."""
    arrays = [columns[f.name].cast(f.type) if f.name in columns else pa.nulls(rows, f.type) for f in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def as_block(batch: pa.RecordBatch) -> Block:
    """Unlike `Block.from_arrow`, this keeps the values that Python cannot read."""
    nulls = [None] * len(batch)
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    return Block(arrays, [*nulls], [*nulls], [*nulls], [*nulls])
