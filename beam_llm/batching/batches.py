"""Elements on their way through a shuffle, and the batches that they are cut into."""

import functools
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindow
from apache_beam.utils.timestamp import Timestamp
from apache_beam.utils.windowed_value import WindowedValue

from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.batching.prompts import prompt_bytes, prompt_of, sort_key

Item = tuple[bytes, int, int, Any, Any]
"""(sort key, bytes, timestamp in microseconds, window or None, element). Beam encodes tuples fastest.

An element other than text is pickled once, which gives its size, and stays so through every shuffle.
"""
TIE_BREAKER_BYTES = 8
_GLOBAL_WINDOW = GlobalWindow()


def element_of(item: Item) -> Any:
    return item[4] if isinstance(item[4], str) else pickle.loads(item[4])


@functools.lru_cache(maxsize=64)
def timestamp_at(micros: int) -> Timestamp:
    """Timestamps are slow to make, and the rows of a table all have the same."""
    return Timestamp(micros=micros)


def put_back(value: Any, micros: int, window: Any) -> WindowedValue:
    """`value` at a timestamp and in a window that were carried as data. None is the global window."""
    return WindowedValue(value, timestamp_at(micros), (window or _GLOBAL_WINDOW,))


class Batch(list[Any]):
    """A list of elements that knows where they came from.

    Attributes:
        timestamps: Each element's own, in microseconds.
    """

    def __init__(self, items: list[Item]) -> None:
        super().__init__(map(element_of, items))
        self.timestamps = [item[2] for item in items]


class ToItem(beam.DoFn):
    """Wraps each element. `lead` gives the start of its sort key, or None to leave it unsorted."""

    def __init__(self, lead: Callable[[Any], bytes] | None) -> None:
        self._lead = lead

    def setup(self) -> None:
        self._random = random.Random()  # Not the shared one, which users seed.

    def process(
        self,
        element: Any,
        timestamp: Timestamp = beam.DoFn.TimestampParam,
        window: Any = beam.DoFn.WindowParam,
    ) -> Iterator[Item]:
        key = self._lead(element) + sort_key(prompt_bytes(prompt_of(element)) or b"") if self._lead else b""
        packed = element if type(element) is str else pickle.dumps(element, pickle.HIGHEST_PROTOCOL)
        size = len(packed.encode(errors="replace") if isinstance(packed, str) else packed)
        # The random end lets identical prompts be cut apart.
        key += self._random.randbytes(TIE_BREAKER_BYTES)
        yield key, size, timestamp.micros, None if isinstance(window, GlobalWindow) else window, packed


def cut(items: Iterable[Item], config: PrefixBatchingConfig) -> Iterator[list[Item]]:
    """Runs of `items`, in their order, that keep within the bounds on a batch."""
    run: list[Item] = []
    size = weight = 0
    for item in items:
        own_weight = config.element_size_fn(element_of(item)) if config.element_size_fn else 1
        too_heavy = config.max_batch_weight is not None and weight + own_weight > config.max_batch_weight
        if run and (len(run) == config.batch_size or size + item[1] > config.max_batch_bytes or too_heavy):
            yield run
            run, size, weight = [], 0, 0
        run.append(item)
        size += item[1]
        weight += own_weight
    if run:
        yield run


def to_batches(
    items: Iterable[Item], config: PrefixBatchingConfig, sort: bool = True
) -> Iterator[WindowedValue]:
    """One group's batches, each in its elements' window and at the earliest of their timestamps."""
    ordered = sorted(items, key=itemgetter(0)) if sort else list(items)
    by_window = defaultdict(list)
    for item in ordered:
        by_window[item[3]].append(item)
    for window, members in by_window.items():
        for run in cut(members, config):
            batch = Batch(run)
            yield put_back(batch, min(batch.timestamps), window)
