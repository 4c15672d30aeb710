"""What the HTML report draws. Workers count it by bundle, in a size that does not grow with the table."""

import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.walk import is_list

TOKEN_BITS = 8
"""A token count is rounded down to this many significant bits."""
MAX_LABELS = 1000
_LABEL_CHARS = 200
_MAX_TICKS = 200
_EXAMPLES = 3
_EXAMPLE_COLUMNS = 8
_EXAMPLE_CHARS = 400


@dataclass
class Timeline:
    """Rows answered in each tick since 1970. Ticks grow longer as the job does."""

    tick_secs: float = 1 / 64
    rows: Counter[int] = field(default_factory=Counter)

    def add(self, rows_by_time: Mapping[float, int]) -> None:
        for moment, rows in rows_by_time.items():
            self.rows[int(moment / self.tick_secs)] += rows
        while self.rows and max(self.rows) - min(self.rows) > _MAX_TICKS:
            self._double_tick()

    def merge(self, other: "Timeline") -> None:
        while self.tick_secs < other.tick_secs:
            self._double_tick()
        self.add({tick * other.tick_secs: rows for tick, rows in other.rows.items()})

    def _double_tick(self) -> None:
        finer, self.rows, self.tick_secs = self.rows, Counter(), self.tick_secs * 2
        for tick, rows in finer.items():
            self.rows[tick // 2] += rows


@dataclass
class Charts:
    timeline: Timeline = field(default_factory=Timeline)
    tokens: defaultdict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """For each column of token counts, the rows that have each count."""
    labels: dict[str, Counter[Any] | None] = field(default_factory=dict)
    """For each answer, or field of one, how often it has each value. None if it is free text."""
    failed_rows: dict[str, list[tuple[str, dict[str, str]]]] = field(default_factory=dict)
    """For each error code, a few messages, each with the start of its row."""

    def add(self, rows: Block, arrivals: Sequence[float], answer_columns: Sequence[str]) -> None:
        self.timeline.add(Counter(arrivals) + Counter({time.time(): len(rows) - len(arrivals)}))
        values_of = functools.cache(rows.column)
        for name in answer_columns:
            for column in (f"{name}_prompt_tokens", f"{name}_completion_tokens"):
                for tokens, count in Counter(map(int, filter(None, rows.column(column)))).items():
                    dropped = max(tokens.bit_length() - TOKEN_BITS, 0)
                    self.tokens[column][tokens >> dropped << dropped] += count
            for path in _label_paths(rows.arrays[name].type) if name in rows.arrays else ():
                if self.labels.get(title := ".".join([name, *filter(None, path)]), True) is not None:
                    self._add_labels(title, Counter(_values_at(values_of(name), path)))
        for index in itertools.compress(itertools.count(), rows.errors):
            error = rows.errors[index]
            if error and len(examples := self.failed_rows.setdefault(error.code, [])) < _EXAMPLES:
                examples.append((_excerpt(error.message), _row_excerpt(rows.take([index]), answer_columns)))

    def merge(self, other: "Charts") -> None:
        self.timeline.merge(other.timeline)
        for column, counts in other.tokens.items():
            self.tokens[column].update(counts)
        for title, labels in other.labels.items():
            self._add_labels(title, labels)
        for code, examples in other.failed_rows.items():
            self.failed_rows[code] = [*self.failed_rows.get(code, ()), *examples][:_EXAMPLES]

    def _add_labels(self, title: str, new: Counter[Any] | None) -> None:
        labels = self.labels.setdefault(title, Counter())
        if labels is None or new is None or any(len(str(label)) > _LABEL_CHARS for label in new):
            self.labels[title] = None
            return
        labels.update(new)
        if len(labels) > MAX_LABELS:
            self.labels[title] = None


def _label_paths(type_: pa.DataType) -> Iterator[tuple[str | None, ...]]:
    """The paths to a type's text, integers and booleans. None stands for the items of a list."""
    if pa.types.is_struct(type_):
        yield from ((each.name, *path) for each in type_ for path in _label_paths(each.type))
    elif is_list(type_):
        yield from ((None, *path) for path in _label_paths(type_.value_type))
    elif pa.types.is_string(type_) or pa.types.is_integer(type_) or pa.types.is_boolean(type_):
        yield ()


def _values_at(values: list[Any], path: Sequence[str | None]) -> list[Any]:
    for step in path:
        present = filter(None, values)
        values = list(itertools.chain(*present)) if step is None else [each.get(step) for each in present]
    return [value for value in values if value is not None]


def _row_excerpt(row: Block, answer_columns: Sequence[str]) -> dict[str, str]:
    """Its first columns, its id, and what the model wrote."""
    own = list(itertools.takewhile(lambda name: name != answer_columns[0], row.arrays))[:_EXAMPLE_COLUMNS]
    added = [f"{answer_columns[0]}_row_id", *(f"{name}_raw" for name in answer_columns)]
    values = {name: row.column(name)[0] for name in (*own, *added)}
    return {name: _excerpt(value) for name, value in values.items() if value is not None or name in own}


def _excerpt(value: Any) -> str:
    if value is None:
        return "(null)"
    text = f"({len(value):,} bytes)" if isinstance(value, bytes) else str(value)
    return text if len(text) <= _EXAMPLE_CHARS else f"{text[:_EXAMPLE_CHARS]}… ({len(text):,} characters)"
