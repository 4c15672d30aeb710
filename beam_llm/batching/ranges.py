"""Samples sort keys, and cuts the key space into ranges of about equal size. Needs no Beam."""

import bisect
import heapq
import itertools
import math
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from beam_llm.batching.prompts import HASH_BYTES

RANGE_ROWS = 2048
RANGE_BYTES = 16 * 2**20
MIN_RANGE_ROWS = 8
# Engines end together only if a runner has ranges left to give to whichever runs low.
_RANGES_AN_ENGINE = 64
_MIN_SPARE_RANGE_ROWS = 256
_SAMPLES_A_RANGE = 16


@dataclass
class KeySample:
    """A priority sample (Duffield, Lund and Thorup) of sort keys, weighted by their share of a range.

    It keeps every key of an input of up to `min_keys`, and about 16 for each range of a large one.
    """

    min_keys: int = 4096
    rows: int = 0
    weight: float = 0.0
    _threshold: float = 0.0
    _heap: list[tuple[float, bytes, float]] = field(default_factory=list)
    _random: random.Random = field(default_factory=random.Random)  # Not the shared one, which users seed.

    def add(self, key: bytes, size: int) -> None:
        weight = max(1 / RANGE_ROWS, size / RANGE_BYTES)
        self.rows += 1
        self.weight += weight
        if (priority := weight / (1 - self._random.random())) > self._threshold:
            self._offer([(priority, key, weight)])

    def merge(self, other: "KeySample") -> None:
        self.rows += other.rows
        self.weight += other.weight
        self._threshold = max(self._threshold, other._threshold)
        self._offer(other._heap)

    def weighted_keys(self) -> list[tuple[bytes, float]]:
        """The keys in order, each with the weight of all that it stands for."""
        floor = self._threshold
        return sorted((key, max(weight, floor)) for priority, key, weight in self._heap if priority > floor)

    def _offer(self, entries: Iterable[tuple[float, bytes, float]]) -> None:
        for entry in entries:
            if entry[0] > self._threshold:
                heapq.heappush(self._heap, entry)
        while len(self._heap) > self.min_keys and self._heap[0][0] < 1 / _SAMPLES_A_RANGE:
            self._threshold = max(self._threshold, heapq.heappop(self._heap)[0])


class RangeLimits(NamedTuple):
    min_ranges: int
    """Ranges come in multiples of this, so that those who share them end together."""
    min_rows: int = MIN_RANGE_ROWS
    """The fewest rows worth a range."""
    spare_ranges: int = 0
    """Up to this many are cut, as long as each fills a good part of an engine."""

    @classmethod
    def for_fleet(cls, engines: int) -> Self:
        return cls(engines, spare_ranges=_RANGES_AN_ENGINE * engines if engines > 1 else 0)


def plan_ranges(
    sample: KeySample, min_ranges: int, min_rows: int = MIN_RANGE_ROWS, spare_ranges: int = 0
) -> list[bytes]:
    """The bounds for a sampled input, within the `RangeLimits`."""
    even = min_ranges * math.ceil(round(sample.weight, 6) / min_ranges)
    ranges = min(even, max(sample.rows // min_rows, math.ceil(sample.weight)))
    spare = min(spare_ranges, sample.rows // _MIN_SPARE_RANGE_ROWS)
    return range_bounds(sample.weighted_keys(), max(ranges, spare))


def range_bounds(sample: Sequence[tuple[bytes, float]], ranges: int) -> list[bytes]:
    """Keys that cut a sorted, weighted sample into about `ranges` runs, none much over twice the mean.

    A prefix that straddles a cut may be computed twice. So each cut moves, by up to half a range,
    to where neighbours share least, and is then shortened to take the whole branch with it.
    """
    if ranges < 2 or len(sample) < 2:
        return []
    keys = [key for key, _ in sample]
    before = [0.0, *itertools.accumulate(weight for _, weight in sample)]
    width = before.pop() / ranges
    bounds: set[bytes] = set()
    for ideal in (width * index for index in range(1, ranges)):
        first = max(bisect.bisect_left(before, ideal - width / 2), 1)
        last = max(bisect.bisect_left(before, ideal + width / 2), first + 1)
        places = range(min(first, len(keys) - 1), min(last, len(keys)))
        shared, _, place = min((_shared(keys[i - 1], keys[i]), abs(before[i] - ideal), i) for i in places)
        if (
            keys[place - 1] == keys[place]
        ):  # Equal keys cannot be cut apart, so they get a range of their own.
            bounds.update((keys[place], keys[place] + b"\0"))
        else:
            bounds.add(keys[place][: (shared + 1) * HASH_BYTES])
    return sorted(bounds)


def _shared(left: bytes, right: bytes) -> int:
    return len(os.path.commonprefix([left, right])) // HASH_BYTES  # noqa: RUF071
