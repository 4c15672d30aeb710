"""A job's tokens, time and price, from its plan and from ever larger rounds of its rows on the engine.

A round takes a latency, which goes with its longest answer, and a time that goes with its tokens. Two
rounds tell those apart. At best the job pays the latency once, and at worst once for each such round.
Larger rounds bring the two ends together.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError
from beam_llm.planning.load import Load, Round
from beam_llm.planning.result import Plan, labelled

Range = tuple[float, float]

_FIRST_ROUND, _SECOND_ROUND = 8, 32
_LEAST_GROWTH, _MOST_GROWTH = 2, 8
# A shorter round is mostly noise.
_LEAST_ROUND_SECS = 5
_MOST_SECS = 300
_WIDEST = 2
# Aimed at: the time for a round's tokens, as a multiple of its latency.
_WORK_TO_LATENCY = 3.5
# A generated token takes as long as between this many prompt tokens, by hardware.
_WEIGHTS = (1, 16)
# By how much the same work varies in time, as a natural logarithm.
_NOISE = 0.14
# A job also reads, checkpoints and writes its rows, which may take cores from the engine.
_JOB_OVERHEAD = 1.08


@dataclass(frozen=True)
class Estimate:
    """What a whole job would take on one engine. Each pair is a range's low and high end.

    Attributes:
        engine: The hardware or servers that were measured. The figures hold for no other.
        prompt_tokens: Those of the requests that are left to send. `computed_tokens` miss the cache.
        hours: The engine's time, without its start.
        cost: `hours` times `hourly_cost`, if that was given.
    """

    engine: str
    rows: int
    prompt_tokens: int
    computed_tokens: int
    generated_tokens: tuple[int, int]
    hours: Range
    cost: Range | None
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return labelled(self._sections())

    def _sections(self) -> Iterator[tuple[str, str]]:
        yield "Estimate", f"{self.rows:,} rows on {self.engine}"
        generated = " to ".join(dict.fromkeys(f"{count:,}" for count in self.generated_tokens))
        yield (
            "Tokens",
            f"{self.prompt_tokens:,} prompt ({self.computed_tokens:,} computed), {generated} generated",
        )
        unit, size = ("minutes", 60) if self.hours[1] > 1 / 30 else ("s", 3600)
        smaller = f" ({_between(self.hours, size)} {unit})" if self.hours[1] < 1 else ""
        yield "Time", f"{_between(self.hours)} engine hours{smaller}, and the engine's start"
        if self.cost:
            yield "Cost", _between(self.cost)
        for note in self.notes:
            yield "Note", note


class Projection:
    """From rounds to the job, which is `scale` times what its plan has read."""

    def __init__(self, plan: Plan, scale: float, rounds: Sequence[Round]) -> None:
        self.rounds = rounds
        self._answers = [tokens for each in rounds for tokens in each.answers]
        self._requests = plan.requests * scale
        self.prompt_tokens, self.computed_tokens = plan.prompt_tokens * scale, plan.planned_tokens * scale
        counted, cached = sum(r.prompt_tokens for r in rounds), sum(r.cached_tokens for r in rounds)
        if plan.spread and (mean := counted / len(self._answers)) > plan.spread.p95:
            # The engine sees tokens that the plan does not, such as an image's.
            unseen = max(mean * self._requests - self.prompt_tokens, 0)
            self.prompt_tokens += unseen
            self.computed_tokens += unseen * (1 - cached / counted)

    def generated(self) -> tuple[float, float]:
        """The job's generated tokens, and two standard errors of that."""
        answers, requests = self._answers, self._requests
        unseen = max(1 - len(answers) / requests, 0)
        error = 2 * statistics.pstdev(answers) * math.sqrt(unseen / len(answers))
        return requests * statistics.fmean(answers), requests * error

    def seconds(self) -> Range:
        last, ends = self.rounds[-1], []
        generated, error = self.generated()
        for weight in _WEIGHTS:
            work = self.computed_tokens + weight * generated
            times, latency = work / self._work(last, weight), self.latency(weight)
            margin = math.exp(math.hypot(_NOISE, weight * error / work))
            for seconds in (latency + (last.seconds - latency) * times, last.seconds * times):
                ends += [seconds / margin, seconds * margin]
        return min(ends), _JOB_OVERHEAD * max(ends)

    def latency(self, weight: float) -> float:
        """The part of the last round's time that a round of fewer such rows would take too."""
        if len(self.rounds) < 2:
            return 0.0
        small, large = self.rounds[-2:]
        growth = self._work(large, weight) / self._work(small, weight)
        longer = max(1, *large.answers) / max(1, *small.answers)
        if growth <= longer:
            return large.seconds
        return min(
            max(longer * (small.seconds * growth - large.seconds) / (growth - longer), 0), large.seconds
        )

    def next_size(self) -> int:
        """The rows of the next round. 0 if the range is narrow enough, or there is no time for one."""
        last = self.rounds[-1]
        if len(self.rounds) == 1:
            return _SECOND_ROUND
        low, high = self.seconds()
        if high <= _WIDEST * low and last.seconds >= _LEAST_ROUND_SECS:
            return 0
        latency = max(map(self.latency, _WEIGHTS))
        work_secs = max(last.seconds - latency, 1e-6)
        wanted = max(_WORK_TO_LATENCY * latency, 1.5 * _LEAST_ROUND_SECS) / work_secs
        affordable = (_MOST_SECS - sum(each.seconds for each in self.rounds) - latency) / work_secs
        growth = min(max(wanted, _LEAST_GROWTH), _MOST_GROWTH, affordable)
        return round(last.rows * growth) if growth >= _LEAST_GROWTH else 0

    def _work(self, round_: Round, weight: float) -> float:
        """In prompt tokens."""
        computed: float = round_.prompt_tokens - round_.cached_tokens
        if not round_.cached_tokens:  # Many servers do not report them.
            computed *= self.computed_tokens / self.prompt_tokens
        return max(computed + weight * sum(round_.answers), 1)


def make_estimate(plan: Plan, rows: int, load: Load, engine: str, hourly_cost: float | None) -> Estimate:
    """`rows` are the whole job's, of which `plan` may have read only the first."""
    job = _measure(plan, rows / plan.rows, load)
    low, high = (seconds / 3600 for seconds in job.seconds())
    generated, error = job.generated()
    sent, took = sum(each.rows for each in job.rounds), sum(each.seconds for each in job.rounds)
    notes = [f"Measured on {sent:,} rows in {took:.0f} s."]
    if high > _WIDEST * low:
        notes.append("The range is wide: those rows varied much, were cached, or left the engine idle.")
    if rows > plan.rows:
        notes.append(f"Scaled up from the first {plan.rows:,} rows.")
    if plan.reused_rows:
        notes.append(f"It leaves out {plan.reused_rows:,} answers that the checkpoint has.")
    return Estimate(
        engine,
        rows,
        round(job.prompt_tokens),
        round(job.computed_tokens),
        (round(max(generated - error, 0)), round(generated + error)),
        (low, high),
        None if hourly_cost is None else (low * hourly_cost, high * hourly_cost),
        tuple(notes),
    )


def _measure(plan: Plan, scale: float, load: Load) -> Projection:
    rounds: list[Round] = []
    size = _FIRST_ROUND if load.rows_left > _FIRST_ROUND + _SECOND_ROUND else load.rows_left
    while True:
        # What a round would leave over must be enough for a larger one.
        size = size if load.rows_left - size > size else load.rows_left
        progress.set_status(f"Timing {size:,} rows for the estimate")
        rounds.append(load.send(size))
        progress.set_status("")
        if not any(each.prompt_tokens for each in rounds):
            raise ConfigurationError(
                "estimate: the engine refused the rows, or did not count their tokens. Fix the errors "
                "that the rows show, or use a server that reports usage."
            )
        job = Projection(plan, scale, rounds)
        if not (load.rows_left and (size := job.next_size())):
            return job


def _between(ends: Range, times: float = 1) -> str:
    """Each end with two significant digits, or all of those before the point."""
    numbers = (end * times for end in ends)
    return " to ".join(f"{n:,.{max(1 - math.floor(math.log10(n)), 0)}f}" for n in numbers)
