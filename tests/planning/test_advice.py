import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_llm.planning.layout import Layout
from beam_llm.tasks.templates import Template
from tests.planning.support import CONTEXT_FIRST, QUESTION_FIRST, questions, words

RULES = words(40, "rules")


def test_a_unique_field_before_a_shared_one_is_found(plan):
    result = plan(questions(), prompt_template=QUESTION_FIRST)
    (advice,) = result.advice
    assert advice.template == CONTEXT_FIRST
    assert advice.factor == pytest.approx(result.planned_tokens / plan(questions()).planned_tokens)
    assert "put `context` before `question`: 3.1 times fewer prompt tokens to compute" in str(result)


def test_a_good_order_gets_no_advice(plan):
    assert plan(questions()).advice == ()


def test_no_advice_when_nothing_is_shared(plan):
    assert plan(questions(50, 1), prompt_template=QUESTION_FIRST).advice == ()


@pytest.mark.parametrize(
    ("given", "better"),
    [
        ("Q: {{ question }}\nP: {{ context }}\nAnswer:\n", "P: {{ context }}\nQ: {{ question }}\nAnswer:\n"),
        ("Q:\n{{ question }}\nP:\n{{ context }}", "P:\n{{ context }}\nQ:\n{{ question }}"),
        ("Q: {{ question }}. P: {{ context }}.", "P: {{ context }}. Q: {{ question }}."),
        ('{{ row["question"] }} {{ context | trim }}', '{{ context | trim }} {{ row["question"] }}'),
        (
            "<q>\n{{ question }}\n</q>\n<p>\n{{ context }}\n</p>",
            "<p>\n{{ context }}\n</p>\n<q>\n{{ question }}\n</q>",
        ),
        (
            "{{ question }}\n\n{% if context %}\n\n{{ context }}\n\n{% endif %}",
            "{% if context %}\n\n{{ context }}\n\n{% endif %}\n\n{{ question }}",
        ),
    ],
)
def test_fields_move_with_their_labels_and_blocks(plan, given, better):
    assert [advice.template for advice in plan(questions(), prompt_template=given).advice] == [better]


@pytest.mark.parametrize("gap", ["\n\n", "\n", " "])
def test_instructions_after_a_unique_field_are_found(plan, gap):
    (advice,) = plan(questions(), prompt_template=f"{{{{ question }}}}{gap}{RULES}").advice
    assert advice.change == "put the fixed text before `question`"
    assert advice.template == f"{RULES}{gap}{{{{ question }}}}"


def test_many_fields_are_ordered_by_how_much_they_repeat(plan):
    rows = [{**row, "rules": RULES} for row in questions()]
    (advice,) = plan(rows, prompt_template="{{ id }}\n{{ question }}\n{{ context }}\n{{ rules }}").advice
    assert advice.change == "put `rules`, `context` before `id`"


def test_the_system_prompt_is_examined_too(plan):
    (advice,) = plan(questions(), system_prompt=QUESTION_FIRST, prompt_template="{{ question }}").advice
    assert (advice.option, advice.template) == ("system_prompt", CONTEXT_FIRST)


def test_a_variable_is_never_moved_before_its_definition(plan):
    source = "{% set asked = question %}{{ asked }}\n\n{{ context }} {{ asked | length }}"
    (advice,) = plan(questions(), prompt_template=source).advice
    assert plan(questions(), prompt_template=advice.template).requests == 50


PIECES = [
    "{{ a }}",
    "{{ b }}",
    "{% if a %}\n\n{{ c }}\n{% endif %}",
    "{# }} #}",
    "A:",
    "</a>",
    ".",
    " ",
    "\n",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_a_layout_loses_nothing(source):
    layout = Layout.of(Template(source, "prompt_template"))
    assert layout.source(layout.parts) == source
