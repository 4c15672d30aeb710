"""Starts the requests that are likely to take longest first, so that a job does not end waiting on them."""

import itertools
import os
from collections.abc import Sequence

from beam_llm.batching.prompts import HASH_BYTES

# About 16 tokens of a prompt take as long as one of an answer.
_PROMPT_BYTES_A_STEP = 64
_WORTH_MOVING = 2


def likely_steps(prompt_bytes: int, max_tokens: int) -> int:
    return prompt_bytes // _PROMPT_BYTES_A_STEP + max_tokens


def longest_first(keys: Sequence[bytes], steps: Sequence[int]) -> Sequence[int]:
    """The order in which to send requests that are sorted by `keys`, as indices.

    It is still a depth-first walk of the prefix tree, so no prefix is computed twice. At each fork it
    takes first the branch that has the longest request.
    """
    if not steps or max(steps) < _WORTH_MOVING * min(steps):
        return range(len(keys))
    order: list[int] = []
    stack = [list(range(len(keys)))]
    while stack:
        branch = stack.pop()
        first, last = keys[branch[0]], keys[branch[-1]]
        if first == last:
            order += sorted(branch, key=steps.__getitem__, reverse=True)
            continue
        fork = (len(os.path.commonprefix([first, last])) // HASH_BYTES + 1) * HASH_BYTES  # noqa: RUF071
        branches = [list(run) for _, run in itertools.groupby(branch, lambda index: keys[index][:fork])]  # noqa: B023
        branches.sort(key=lambda run: max(map(steps.__getitem__, run)), reverse=True)
        stack += reversed(branches)
    return order
