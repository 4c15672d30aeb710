"""Seeded random rows of another source."""

import heapq
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from beam_llm.connectors.base import Source
from beam_llm.connectors.bigquery import is_bigquery
from beam_llm.core.block import Block
from beam_llm.core.options import InputOptions

# A sample of up to `FEW_ROWS` reads only `_PARTS` parts of the input, so that its time does not grow with it.
FEW_ROWS = 100
_PARTS = 32
_BLOCKS_A_SECTION = 4
_READ_BYTES = 256 << 20


class SampledSource(Source):
    """`options.sample` rows from across `source`, in its order. They are picked by their position."""

    def __init__(self, source: Source, options: InputOptions) -> None:
        assert options.sample
        self.source, self._count = source, options.sample
        self._is_bigquery = bool(options.input_query) or is_bigquery(source.name)
        self.name, self.schema, self.partitions = source.name, source.schema, source.partitions

    def identity(self) -> str:
        return f"{self.source.identity()} sample {self._count}"

    def version(self) -> str | None:
        return self.source.version()

    def places(self) -> Sequence[str]:
        return self.source.places()

    def splits(self, limit: int | None) -> Iterable[Block]:
        """With a `limit`, the sample is of the rows that it leaves."""
        if self._is_bigquery:  # Its rows have no position, and its own limit takes seeded random ones.
            return self.source.blocks(min(self._count, limit or self._count))
        if limit is None and self._count <= FEW_ROWS:
            blocks = _pick(_some_blocks(self.source), self._count)
            if sum(map(len, blocks)) == self._count:
                return blocks
        return _pick(self.source.blocks(limit), self._count)

    def read_split(self, split: Block) -> list[Block]:
        return [split]

    # These two describe the whole input, so that a sample gets the whole job's order of `field_columns`.
    def sections(self, count: int) -> list[Iterator[Block]]:
        return self.source.sections(count)

    def estimate_rows(self, row_bytes: float) -> int | None:
        return self.source.estimate_rows(row_bytes)


def _some_blocks(source: Source) -> Iterator[Block]:
    """The starts of equal sections or, if there are too few of those, of random splits."""
    if len(sections := source.sections(_PARTS)) == _PARTS:
        for section in sections:
            yield from itertools.islice(section, _BLOCKS_A_SECTION)
        return
    chance = random.Random(0)
    splits = heapq.nsmallest(_PARTS, enumerate(source.splits(None)), key=lambda _: chance.random())
    for _, split in sorted(splits, key=itemgetter(0)):
        left = _READ_BYTES // len(splits)
        for block in source.read_split(split):
            yield block
            if (left := left - block.nbytes) <= 0:
                break


def _pick(blocks: Iterable[Block], count: int) -> list[Block]:
    """The `count` rows that draw the lowest numbers. It holds about twice as many at most."""
    chance, bound, held = random.Random(0), 1.0, 0
    kept: list[tuple[Block, list[float]]] = []
    for block in blocks:
        kept += _up_to(bound, [(block, numbers := [chance.random() for _ in range(len(block))])])
        if (held := held + sum(number <= bound for number in numbers)) >= 2 * count:
            bound = _lowest(count, kept)
            kept, held = _up_to(bound, kept), count
    return [block for block, _ in _up_to(_lowest(count, kept), kept)]


def _lowest(count: int, drawn: Iterable[tuple[Block, list[float]]]) -> float:
    """The highest of the `count` lowest numbers."""
    return max(heapq.nsmallest(count, (number for _, numbers in drawn for number in numbers)), default=0.0)


def _up_to(bound: float, drawn: Iterable[tuple[Block, list[float]]]) -> list[tuple[Block, list[float]]]:
    return [
        (block.take(indices), [numbers[index] for index in indices])
        for block, numbers in drawn
        if (indices := [index for index, number in enumerate(numbers) if number <= bound])
    ]
