"""How long the prompts are, and how many do not fit."""

import bisect
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from beam_llm.core.errors import RowError
from beam_llm.planning.result import Spread
from beam_llm.planning.sample import Meter
from beam_llm.planning.survey import Pending


@dataclass(frozen=True)
class Lengths:
    spread: Spread | None = None
    too_long_rows: int = 0
    cramped_rows: int = 0
    fitting_model_len: int = 0


def measure_lengths(meter: Meter, requests: Sequence[Pending], sample: Sequence[Pending]) -> Lengths:
    """A sample would miss the few that are too long, so the largest by bytes are all measured too."""
    largest = heapq.nlargest(len(sample) // 20 + 1, requests, key=lambda request: request.size)
    weights = dict.fromkeys(largest, 1.0)
    others = [request for request in sample if request not in weights]
    weights.update(dict.fromkeys(others, (len(requests) - len(largest)) / max(len(others), 1)))

    lengths = []
    too_long = cramped = 0.0
    fitting, limit = 0, meter.capacity.max_model_len
    for request, weight in weights.items():
        if isinstance(encoded := meter.encode(request), RowError):
            continue
        length = len(encoded.tokens)
        lengths.append((length, weight))
        fitting = max(fitting, length + request.max_tokens)
        if meter.capacity.refuses(length):
            too_long += weight * request.rows
        elif limit and length + request.max_tokens > limit:
            cramped += weight * request.rows
    return Lengths(_spread(sorted(lengths)) if lengths else None, round(too_long), round(cramped), fitting)


def _spread(lengths: Sequence[tuple[int, float]]) -> Spread:
    up_to = list(itertools.accumulate(weight for _, weight in lengths))
    return Spread(*(lengths[bisect.bisect_left(up_to, share * up_to[-1])][0] for share in (0, 0.5, 0.95, 1)))
