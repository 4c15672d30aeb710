"""The estimate's arithmetic, on simulated engines whose true time is known."""

import heapq
import random
from types import SimpleNamespace

import pytest

from beam_llm.planning.estimate import make_estimate
from beam_llm.planning.load import Round
from beam_llm.planning.result import Spread

ROWS, PROMPT = 50_000, 200
ENGINES = {
    # The seconds of a step, those of a generated and of a prompt token, and the requests that run at once.
    "small GPU": (0.03, 1e-4, 4e-5, 256),
    "large GPU": (0.008, 2e-5, 1e-5, 1024),
    "CPU": (0.05, 3e-3, 1e-3, 128),
    "one at a time": (0.005, 0, 1e-4, 1),
}
ANSWERS = {
    "none": lambda chance: 0,
    "short": lambda chance: chance.randint(2, 8),
    "long": lambda chance: chance.randint(100, 300),
    "long-tailed": lambda chance: min(int(chance.expovariate(1 / 60)) + 1, 512),
}


class Simulation:
    """Stands for `Load`, with continuous batching."""

    def __init__(self, engine, answer, prompt=PROMPT):
        self._engine, self._answer, self._prompt = engine, answer, prompt
        self._chance = random.Random(0)
        self.rows_left = 2**14

    def send(self, count):
        step, generated, prompt, at_once = self._engine
        answers, free_at = [self._answer(self._chance) for _ in range(count)], [0] * at_once
        for answer in answers:
            heapq.heapreplace(free_at, free_at[0] + max(answer, 1))
        self.rows_left -= count
        seconds = step * max(free_at) + generated * sum(answers) + prompt * self._prompt * count
        return Round(seconds, count, self._prompt * count, 0, answers)


def estimate(load, rows=ROWS, hourly_cost=None):
    tokens = {"prompt_tokens": ROWS * PROMPT, "planned_tokens": ROWS * PROMPT}
    plan = SimpleNamespace(rows=ROWS, requests=ROWS, reused_rows=0, spread=Spread(*[PROMPT] * 4), **tokens)
    return make_estimate(plan, rows, load, "a simulation", hourly_cost)


@pytest.mark.parametrize("answers", ANSWERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_true_time_is_in_a_range_that_says_so_if_it_is_wide(engine, answers):
    load = Simulation(ENGINES[engine], ANSWERS[answers])
    found, whole = estimate(load), load.send(ROWS)

    assert found.hours[0] <= whole.seconds / 3600 <= found.hours[1]
    assert found.hours[1] <= 2 * found.hours[0] or (engine == "CPU" and "wide" in str(found))
    assert found.generated_tokens[0] <= sum(whole.answers) <= found.generated_tokens[1]


def test_it_scales_to_rows_that_the_plan_did_not_read_and_to_tokens_that_it_cannot_count():
    load = Simulation(ENGINES["small GPU"], ANSWERS["short"], prompt=5 * PROMPT)
    found = estimate(load, rows=10 * ROWS, hourly_cost=2.5)

    assert found.hours[0] <= 10 * load.send(ROWS).seconds / 3600 <= found.hours[1]
    assert found.prompt_tokens == 10 * ROWS * 5 * PROMPT
    assert found.cost == pytest.approx([2.5 * hours for hours in found.hours])
    assert "Scaled up from the first 50,000 rows" in str(found)
