"""Costs an unsorted order of more requests than can be tokenized.

There a request's best match may lie a whole cache back, which is more than a sample holds. But
every request has a sort key, and keys share a start as far as their prompts do. So the cache is
simulated on blocks made from keys, and the sample corrects the result.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

from beam_llm.batching.prompts import sort_key
from beam_llm.planning.cache import Blocks, computed_tokens
from beam_llm.planning.sample import Meter, Run, long_runs
from beam_llm.planning.survey import Pending

SIMULATED_BLOCKS = 3_000_000
# A key's hashes each cover 64 bytes, so this rounds to the nearest.
_ROUNDING_BYTES = 32


class Sketch:
    """`by_prefix` are the requests in sorted order, and `runs` those of them that `meter` tokenizes."""

    def __init__(self, meter: Meter, by_prefix: Sequence[Pending], runs: Sequence[Run]) -> None:
        self._cache, self._max_model_len = meter.capacity.cache, meter.capacity.max_model_len
        sample = [each for run in runs for place in run.counted if (each := meter.accepted(by_prefix[place]))]
        tokens = sum(len(each.tokens) for each in sample)
        self._token_bytes = sum(each.size for each in sample) / tokens if tokens else 1.0
        self._measured = meter.cost(by_prefix, runs)
        # Keys know nothing of the chat template, whose closing tokens every request computes.
        self._correction = self._measured.computed - self._simulate(by_prefix, runs)

    def computed(self, order: Sequence[Pending]) -> float:
        """The prompt tokens computed in `order`."""
        blocks = sum(request.size for request in order) / self._token_bytes / self._cache.block_size
        runs = long_runs(len(order), int(len(order) * SIMULATED_BLOCKS / max(blocks, 1)))
        estimate = self._simulate(order, runs) + self._correction
        return min(max(estimate, self._measured.floor), self._measured.prompt_tokens)

    def _simulate(self, order: Sequence[Pending], runs: Sequence[Run]) -> float:
        def computed(places: range) -> int:
            prompts = self._blocks(order[place] for place in places)
            return computed_tokens(prompts, self._cache.block_size, self._cache.blocks)

        total = sum(computed(range(run.warm.start, run.counted.stop)) - computed(run.warm) for run in runs)
        return total * len(order) / sum(len(run.counted) for run in runs)

    def _blocks(self, requests: Iterable[Pending]) -> Iterator[Blocks]:
        block_size = self._cache.block_size
        block_bytes = block_size * self._token_bytes
        for request in requests:
            tokens = round(request.size / self._token_bytes)
            if not self._max_model_len or tokens < self._max_model_len:
                ends = (int(block_bytes * (index + 1)) for index in range(tokens // block_size))
                key, adapter = request.sort_key, request.adapter
                yield Blocks(
                    tokens, tuple(adapter + end.to_bytes(4) + key[: _key_length(end)] for end in ends)
                )


@functools.lru_cache(maxsize=2**16)
def _key_length(text_bytes: int) -> int:
    """How much of a sort key stands for that much of a prompt."""
    return len(sort_key(bytes(max(text_bytes - _ROUNDING_BYTES, 1))))
