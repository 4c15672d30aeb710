"""The shared prefixes that save most."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from beam_llm.planning.result import SharedPrefix
from beam_llm.planning.sample import Encoded

# How many prefixes are shown at each level.
_WIDTHS = (3, 3, 2)


def largest_prefixes(
    prompts: Mapping[int, Encoded], block_size: int, decode: Callable[[Sequence[int]], str]
) -> tuple[SharedPrefix, ...]:
    """`prompts` are keyed by their places in sorted order, which has gaps if they are a sample."""
    places = sorted(prompts)
    following = dict(itertools.pairwise(places))

    def count(group: list[int]) -> int:
        """What sorts between two members is a member too."""
        members = set(group)
        return sum(following[place] - place if following.get(place) in members else 1 for place in group)

    def shared(group: list[int]) -> Sequence[int]:
        members = [prompts[place].tokens for place in group]
        first, last = min(members), max(members)
        differences = (at for at, token in enumerate(first) if token != last[at])
        return first[: next(differences, len(first))]

    def branches(group: list[int], start: int, widths: Sequence[int]) -> tuple[SharedPrefix, ...]:
        if not widths:
            return ()
        by_next_block = defaultdict(list)
        for place in group:
            if len(hashes := prompts[place].blocks.hashes) > start // block_size:
                by_next_block[hashes[start // block_size]].append(place)
        found = [(count(each), shared(each), each) for each in by_next_block.values() if len(each) > 1]
        # A few tokens that happen to end a block are not worth a line.
        found = [each for each in found if 2 * (len(each[1]) - start) >= block_size]
        largest = heapq.nlargest(widths[0], found, key=lambda each: (each[0] - 1) * (len(each[1]) - start))
        return tuple(
            SharedPrefix(
                size, len(tokens), decode(tokens[start:]), branches(members, len(tokens), widths[1:])
            )
            for size, tokens, members in largest
        )

    return branches(places, 0, _WIDTHS)
