"""Tokenizes runs of neighbouring requests, and scales what they cost to the whole input.

Rows picked at random share less than the table does: of five questions on one passage, a sample
would seldom hold two. But what a request costs depends only on those just before it. So the sample
is runs of the order in question, each led by requests that only warm the cache.
"""

import random
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_llm.core.errors import RowError
from beam_llm.engine.encoder import Encoder
from beam_llm.planning.cache import Blocks, computed_tokens, floor_of
from beam_llm.planning.capacity import Capacity
from beam_llm.planning.survey import Pending
from beam_llm.tasks.prompts import Prompter

SAMPLE_REQUESTS = 20_000
SAMPLE_BYTES = 24 * 2**20
_SHORT_RUN = 16
_LONG_RUNS = 4


class Run(NamedTuple):
    """Places in an order."""

    warm: range
    counted: range


def sample_size(requests: Sequence[Pending]) -> int:
    size = sum(request.size for request in requests)
    return max(min(SAMPLE_REQUESTS, len(requests) * SAMPLE_BYTES // max(size, 1)), 4 * _SHORT_RUN)


def short_runs(total: int, size: int) -> list[Run]:
    """For a sorted order, in which a request's best match is a close neighbour."""
    return random_runs(total, size, max(size // _SHORT_RUN, 1), 0.25, random.Random(0))


def long_runs(total: int, size: int) -> list[Run]:
    """For any other order, in which it is anywhere in the cache."""
    return random_runs(total, max(size, _LONG_RUNS * _SHORT_RUN), _LONG_RUNS, 0.6, random.Random(0))


def random_runs(total: int, size: int, count: int, warm_share: float, chance: random.Random) -> list[Run]:
    """`count` runs of about `size` places in all. Even steps could fall in time with groups of one size."""
    if total <= size:
        return [Run(range(0), range(total))]
    warm = int(size // count * warm_share)
    counted = size // count - warm
    starts = [
        chance.randint(total * index // count, total * (index + 1) // count - counted)
        for index in range(count)
    ]
    return [Run(range(max(start - warm, 0), start), range(start, start + counted)) for start in starts]


class Encoded(NamedTuple):
    tokens: "array[int]"
    blocks: Blocks
    size: int
    """The bytes of its text."""


@dataclass(frozen=True)
class Cost:
    prompt_tokens: float
    computed: float
    floor: float


class Meter:
    """Costs requests with each task's prompter and encoder. It tokenizes each of them once at most."""

    def __init__(
        self, prompters: Sequence[Prompter], encoders: Sequence[Encoder], capacity: Capacity
    ) -> None:
        self.prompters = prompters
        self.encoders = encoders
        self.capacity = capacity
        self._encoded: dict[Pending, Encoded | RowError] = {}

    def render(self, pending: Pending) -> tuple[str, dict[str, Any]]:
        """The prompt as the model sees it, and the request's fields. Raises `RowError`."""
        prompter = self.prompters[pending.task]
        request = prompter.request(pending.values)
        fields = {**prompter.fields, **request.params}
        if isinstance(request.prompt, str):  # A batch file may have plain prompts beside conversations.
            return request.prompt, fields
        return self.encoders[pending.task].render(request.prompt, fields), fields

    def encode(self, pending: Pending) -> Encoded | RowError:
        if pending not in self._encoded:
            try:
                text, fields = self.render(pending)
            except RowError as error:
                self._encoded[pending] = error.with_traceback(None)
            else:
                tokens = array("I", self.encoders[pending.task].encode(text, fields))
                blocks = Blocks.of(tokens, self.capacity.cache.block_size, pending.adapter)
                self._encoded[pending] = Encoded(tokens, blocks, len(text.encode()))
        return self._encoded[pending]

    def accepted(self, pending: Pending) -> Encoded | None:
        """None if the engine would refuse the request."""
        encoded = self.encode(pending)
        return (
            None if isinstance(encoded, RowError) or self.capacity.refuses(len(encoded.tokens)) else encoded
        )

    def failures(self) -> list[RowError]:
        """Among the requests seen so far."""
        return [each for each in self._encoded.values() if isinstance(each, RowError)]

    def cost(self, order: Sequence[Pending], runs: Sequence[Run]) -> Cost:
        """That of all of `order`, judged by `runs`."""
        cache = self.capacity.cache

        def blocks(places: Iterable[int]) -> list[Blocks]:
            return [each.blocks for place in places if (each := self.accepted(order[place]))]

        pairs = [(blocks(run.warm), blocks(run.counted)) for run in runs]
        scale = len(order) / max(sum(len(run.counted) for run in runs), 1)

        def total(of: Callable[[list[Blocks]], int]) -> float:
            return scale * sum(of(warm + counted) - of(warm) for warm, counted in pairs)

        return Cost(
            total(lambda prompts: sum(prompt.tokens for prompt in prompts)),
            total(lambda prompts: computed_tokens(prompts, cache.block_size, cache.blocks)),
            total(lambda prompts: floor_of(prompts, cache.block_size)),
        )
