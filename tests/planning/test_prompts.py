"""Plans of jobs with several prompts, or with `field_columns`."""

import pytest

from tests.planning.support import questions, words

TABLE = questions(each=1)
ASKS = {name: words(6, name) for name in "abc"}


def prompts(form):
    return {name: {"prompt_template": form.replace("ASK", ask)} for name, ask in ASKS.items()}


def test_a_document_is_computed_once_for_all_of_its_prompts(plan):
    found = plan(TABLE, prompts=prompts("Passage: {{ context }}\n\nASK"))
    # Each of the 30 prompts has 47 tokens, and a passage's three share 40.
    assert (found.rows, found.requests, found.prompt_tokens) == (10, 30, 30 * 47)
    assert found.planned_tokens == found.floor_tokens == 10 * 40 + 30 * 7
    assert not found.advice
    assert "10 x 3 prompts: 30 to send" in str(found)


@pytest.mark.parametrize("form", ["ASK\n\nPassage: {{ context }}\n\nAnswer:", "ASK: {{ context }}"])
def test_questions_before_the_document_get_advice_that_holds(plan, form):
    found = plan(TABLE, prompts=prompts(form))
    assert [advice.option for advice in found.advice] == [f'prompt_template of prompt "{n}"' for n in ASKS]
    assert "put `context` before the question in every prompt" in str(found)

    advised = {name: {"prompt_template": a.template} for name, a in zip(ASKS, found.advice, strict=True)}
    assert all(ASKS[name] in own["prompt_template"] for name, own in advised.items())
    gain = found.planned_tokens / plan(TABLE, prompts=advised).planned_tokens
    assert gain == pytest.approx(found.advice[0].factor)
    assert gain > 1.7


def test_system_prompts_that_differ_are_noted(plan):
    found = plan(TABLE, prompts={name: {"system_prompt": ask} for name, ask in ASKS.items()})
    assert any("system prompts differ" in note for note in found.notes)


def test_a_plan_shows_the_order_of_fields_and_keeps_none(plan, tmp_path):
    options = {"prompt_template": "{{ fields }}", "checkpoint_path": tmp_path / "kept"}
    found = plan(questions(), field_columns=["question", "context"], **options)
    assert found.field_order == {"model_output": ("context", "question")}
    assert "Fields    context, question" in str(found)
    assert found.planned_tokens == 10 * 40 + 50 * 7
    assert not (tmp_path / "kept").exists()
