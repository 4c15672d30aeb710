"""Times an engine on some of a job's own rows."""

import itertools
import math
import random
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from operator import attrgetter

from beam_llm.core.block import Block
from beam_llm.core.progress import Monitor
from beam_llm.inference.sender import Answered, Chunk, Sender
from beam_llm.inference.workload import Workload
from beam_llm.planning.sample import random_runs
from beam_llm.planning.survey import Survey

_POOL_ROWS, _POOL_BYTES = 2**14, 2**28
_FEWEST_POOL_ROWS = 128


@dataclass(frozen=True)
class Round:
    """Rows that were sent all at once, and the time until the last was answered."""

    seconds: float
    rows: int
    prompt_tokens: int
    cached_tokens: int
    answers: Sequence[float]
    """The tokens generated for each request."""


def send_now(workload: Workload, chunks: Iterable[Chunk]) -> Generator[Answered, None, None]:
    """Sends as a job does, with no pipeline and no checkpoint. Gives each chunk as soon as it is answered."""
    with closing(Sender(workload, None, Monitor())) as sender:
        for chunk in chunks:  # A range each, or it would wait for the chunks before it.
            yield from sender.send([chunk])
        yield from sender.drain()


class Load:
    """Holds some of the rows that a job would send, and sends each of them once at most.

    It takes runs of neighbours in the job's order, so that they share prefixes as the job's rows do.
    `blocks` are the surveyed rows again, and `row_bytes` their mean size.
    """

    def __init__(self, workload: Workload, survey: Survey, blocks: Iterable[Block], row_bytes: float) -> None:
        self._workload = workload
        # Not seeded: the next estimate would find these very prompts in the engine's cache.
        self._chance = random.Random()
        in_order = sorted(survey.pending, key=attrgetter("order_key"))
        ids = list({each.row_number: each.row_id for each in in_order}.values())
        most = min(_POOL_ROWS, max(int(_POOL_BYTES / max(row_bytes, 1)), _FEWEST_POOL_ROWS))
        ids = [ids[place] for place in self._places(len(ids), most)]
        wanted = set(ids)
        self._rows = Block.concat(
            [
                block.take([index for index, own in enumerate(block.ids) if own in wanted])
                for block in map(workload.identify, _first_rows(blocks, survey.rows))
            ]
        )
        found = {own: index for index, own in enumerate(self._rows.ids)}
        self._unsent = [found[own] for own in ids if own in found]

    @property
    def rows_left(self) -> int:
        return len(self._unsent)

    def send(self, count: int) -> Round:
        places = set(self._places(self.rows_left, count))
        encoded = self._workload.encode(self._rows.take([self._unsent[place] for place in sorted(places)]))
        self._unsent = [index for place, index in enumerate(self._unsent) if place not in places]
        # A block for each row, so that each has its own counts.
        chunk = Chunk([encoded.take([index]) for index in range(len(places))], 0)
        started, answered = time.monotonic(), send_now(self._workload, [chunk])
        first, seconds = next(answered), time.monotonic() - started
        counts = [each.counts for each in itertools.chain([first], answered)]
        return Round(
            seconds,
            len(counts),
            sum(each["prompt_tokens"] for each in counts),
            sum(each["cached_tokens"] for each in counts),
            [
                each["completion_tokens"] / each["requests"]
                for each in counts
                for _ in range(each["requests"])
            ],
        )

    def _places(self, total: int, count: int) -> list[int]:
        runs = random_runs(total, count, math.isqrt(count), warm_share=0, chance=self._chance)
        return [place for run in runs for place in run.counted]


def _first_rows(blocks: Iterable[Block], count: int) -> Iterator[Block]:
    for block in blocks:
        yield block
        if (count := count - len(block)) <= 0:
            return
