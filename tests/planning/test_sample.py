import pytest

from beam_llm.planning import sample, sketch, survey
from tests.planning.support import QUESTION_FIRST, cache_of, questions, words

ROWS = questions(400, 5)


@pytest.mark.parametrize("blocks", [200, 2500, 100_000])
def test_a_sample_keeps_the_sharing_of_small_groups(plan, monkeypatch, blocks):
    exact = plan(ROWS, **cache_of(blocks))
    monkeypatch.setattr(sample, "SAMPLE_REQUESTS", 400)
    estimate = plan(ROWS, **cache_of(blocks))
    for name in ("prompt_tokens", "input_order_tokens", "planned_tokens", "floor_tokens"):
        assert getattr(estimate, name) == pytest.approx(getattr(exact, name), rel=0.1), name
    assert (estimate.rows, estimate.requests) == (2000, 2000)
    assert estimate.prefixes[0].requests == 5
    assert (exact.sampled, estimate.sampled) == (False, True)
    assert "about 400 of 2,000 requests" in str(estimate)
    assert "Sampled" not in str(exact)


def test_an_order_too_long_to_simulate_is_judged_by_runs_of_it(plan, monkeypatch):
    exact = plan(ROWS, **cache_of(500))
    monkeypatch.setattr(sample, "SAMPLE_REQUESTS", 400)
    monkeypatch.setattr(sketch, "SIMULATED_BLOCKS", 8000)
    assert plan(ROWS, **cache_of(500)).input_order_tokens == pytest.approx(exact.input_order_tokens, rel=0.1)


def test_a_sample_still_gives_advice_and_finds_the_one_long_row(plan, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_REQUESTS", 800)
    rows = [*ROWS, {"context": words(500, "long"), "question": "w1"}]
    result = plan(rows, prompt_template=QUESTION_FIRST, max_model_len=100)
    assert (result.too_long_rows, result.fitting_model_len, result.spread.median) == (1, 506 + 8, 47)
    assert result.advice[0].factor == pytest.approx(47 / 15, rel=0.15)


def test_a_prefix_of_every_row_is_counted_beyond_the_sample(plan, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_REQUESTS", 400)
    (root,) = plan(ROWS, system_prompt=words(20, "system")).prefixes
    assert 1850 < root.requests <= 2000


@pytest.mark.parametrize(("bound", "value"), [("MAX_ROWS", 20), ("MAX_HELD_CHARS", 1000)])
def test_it_says_when_it_stopped_reading(plan, monkeypatch, bound, value):
    monkeypatch.setattr(survey, bound, value)
    result = plan(questions())
    assert result.sampled
    assert 0 < result.rows <= 20
    assert f"only the first {result.rows} rows were read" in str(result)
