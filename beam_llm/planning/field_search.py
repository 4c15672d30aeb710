"""Finds the order of fields that leaves the fewest tokens to compute in a whole table, from a sample.

In sorted order, a field is computed once for each distinct combination of itself and the fields
before it. That depends on which fields those are and not on their order, so the search is over sets.
"""

import functools
import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

_EXACT_UP_TO = 7
_BEAM_WORK = 300
_PARTS = 32
# About how tokenizers cut text. Numbers and Chinese take many more tokens a character than English.
_TOKEN = re.compile(r" ?[A-Za-z]{1,8}|\s+|.")
_LINES_TOKENIZED = 100

Order = tuple[str, ...]


def best_order(lines: Mapping[str, Sequence[str]], leads: Sequence[str], table_rows: int) -> Order:
    """Exact for a few fields, and greedy for many.

    Args:
        lines: For each field, its line in every row of the sample. Rows are in the table's order.
        leads: For every row of the sample, what the prompt shows before its fields.
    """
    costs, names = _Costs(lines, leads, table_rows), tuple(lines)
    is_exact = len(names) <= _EXACT_UP_TO
    width = None if is_exact else 1 + _BEAM_WORK // len(names) ** 2
    # For each set of first fields, its best order and what that saves.
    best: list[tuple[float, Order]] = [(0.0, ())]
    while len(best[0][1]) < len(names):
        longer: dict[frozenset[str], tuple[float, Order]] = {}
        for saved, start in best:
            for name in (name for name in names if name not in start):
                key, total = frozenset((*start, name)), saved + costs.saving(frozenset(start), name)
                if key not in longer or total > longer[key][0]:
                    longer[key] = total, (*start, name)
        best = sorted(longer.values(), key=lambda each: -each[0])[:width]
        if not is_exact and costs.distinct(frozenset(best[0][1])) >= table_rows:
            break  # Nothing that follows is shared.
    start = best[0][1]
    order = (*start, *(name for name in names if name not in start))
    return order if is_exact else _swap_neighbours(order, costs)


def _swap_neighbours(order: Order, costs: "_Costs") -> Order:
    """A greedy search takes a long field first, and leaves behind the short ones that it determines."""
    names = list(order)
    for _ in names:
        before_pass = tuple(names)
        for at in reversed(range(len(names) - 1)):
            start, one, other = frozenset(names[:at]), names[at], names[at + 1]
            kept = costs.saving(start, one) + costs.saving(start | {one}, other)
            if costs.saving(start, other) + costs.saving(start | {other}, one) > kept:
                names[at], names[at + 1] = other, one
        if tuple(names) == before_pass:
            break
    return tuple(names)


class _Costs:
    def __init__(self, lines: Mapping[str, Sequence[str]], leads: Sequence[str], table_rows: int) -> None:
        self._rows = table_rows
        self._leads = _hashes(leads)
        self._hashes = {name: _hashes(own) for name, own in lines.items()}
        self._common: dict[str, float] = {}
        """The tokens that all of a field's lines start with, such as its label."""
        self._own: dict[str, np.ndarray] = {}
        for name, own in lines.items():
            some = "\n".join(line[:1000] for line in own[:: len(own) // _LINES_TOKENIZED + 1])
            rate = len(_TOKEN.findall(some)) / len(some)
            common = len(os.path.commonprefix(own))  # noqa: RUF071
            self._common[name] = rate * common
            self._own[name] = rate * (np.fromiter(map(len, own), np.int64) - common) + 1
        self._totals = {name: float(own.mean()) * table_rows for name, own in self._own.items()}
        self._combinations = functools.lru_cache(2**_EXACT_UP_TO)(self._count)

    def distinct(self, fields: frozenset[str]) -> float:
        return self._combinations(fields)[0]

    def saving(self, before: frozenset[str], name: str) -> float:
        """The tokens of the field that are not computed, if it comes right after `before`."""
        distinct, first_rows = self._combinations(before | {name})
        common = self._common[name] * (self._rows - self.distinct(before))
        return round(common + self._totals[name] - distinct * float(self._own[name][first_rows].mean()), 3)

    def _count(self, fields: frozenset[str]) -> tuple[float, np.ndarray]:
        return count_distinct(sum((self._hashes[name] for name in fields), self._leads), self._rows)


def _hashes(texts: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(hash, texts), np.int64)


def count_distinct(keys: np.ndarray, table_rows: int) -> tuple[float, np.ndarray]:
    """About how many distinct keys the table has, and where each of the sample's first comes.

    This is Chao and Lin's estimator (2012) for sampling without replacement: many keys that were met
    once, and few that were met twice, mean many unseen. It counts the parts of the sample that have a
    key, and not its rows, since a sorted table repeats a key in one place and then never again.
    """
    rows, size = np.argsort(keys, kind="stable"), len(keys)
    is_first = np.r_[True, np.diff(keys[rows]) != 0]
    starts = np.flatnonzero(is_first)
    first, last = rows[starts], rows[np.r_[starts[1:], size] - 1]
    is_local = last - first < size / _PARTS
    parts = np.add.reduceat(is_first | np.r_[True, np.diff(rows * _PARTS // size) != 0], starts)
    once, twice = int(is_local.sum()), int(((parts == 2) & ~is_local).sum())
    if table_rows <= size or not once:
        return len(starts), np.sort(first)
    unseen = once**2 / (2 * twice + once * size / (table_rows - size))
    return min(round(len(starts) + unseen), table_rows), np.sort(first)
