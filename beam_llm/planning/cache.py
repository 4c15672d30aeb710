"""A model of vLLM's prefix cache. It needs neither Beam nor vLLM.

vLLM caches whole blocks of tokens, each under a hash of all the tokens up to its end. A request
reuses its leading blocks as far as they are cached, but always computes its last token.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self


class Blocks(NamedTuple):
    """A prompt as the cache sees it."""

    tokens: int
    hashes: tuple[bytes, ...]
    """One for each whole block."""

    @classmethod
    def of(cls, prompt: Sequence[int], block_size: int, adapter: bytes = b"") -> Self:
        """Each adapter has blocks of its own."""
        if block_size < 1:
            raise ValueError(f"block_size must be at least 1, not {block_size}")
        ids = array("I", list(prompt))
        hashes = [adapter]
        for end in range(block_size, len(ids) + 1, block_size):
            block = ids[end - block_size : end].tobytes()
            hashes.append(hashlib.blake2b(hashes[-1] + block, digest_size=12).digest())
        return cls(len(ids), tuple(hashes[1:]))

    def reusable(self, block_size: int) -> tuple[bytes, ...]:
        """The blocks that end before the last token."""
        return self.hashes[: max(self.tokens - 1, 0) // block_size]


def floor_tokens(prompts: Iterable[Sequence[int]], block_size: int) -> int:
    """The fewest prompt tokens that any order of `prompts` could compute, with any size of cache."""
    return floor_of((Blocks.of(prompt, block_size) for prompt in prompts), block_size)


def floor_of(prompts: Iterable[Blocks], block_size: int) -> int:
    # A prompt that ends with a block's end computes that block whether it is cached or not. So at
    # best such a prompt goes first, and the longer ones get the block for nothing.
    reusable: set[bytes] = set()
    last_blocks: set[bytes] = set()
    tails = 0
    for prompt in prompts:
        leading = prompt.reusable(block_size)
        reusable.update(leading)
        last_blocks.update(prompt.hashes[len(leading) :])
        tails += prompt.tokens - len(leading) * block_size
    return tails + len(reusable - last_blocks) * block_size


def computed_tokens(prompts: Iterable[Blocks], block_size: int, cache_blocks: int) -> int:
    """The prompt tokens computed when `prompts` run in turn, in a cache of `cache_blocks` blocks.

    The least recently used block is evicted first, and of one prompt's blocks the last.
    """
    cached: OrderedDict[bytes, None] = OrderedDict()
    computed = 0
    for prompt in prompts:
        computed += prompt.tokens
        for block in prompt.reusable(block_size):
            if block not in cached:
                break
            computed -= block_size
        for block in reversed(prompt.hashes):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > cache_blocks:
            cached.popitem(last=False)
    return computed
