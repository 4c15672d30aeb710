"""With a model whose every word is one token, behind the stand-in."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import beam_llm
from beam_llm.core.options import EngineOptions
from beam_llm.engine.spec import EngineSpec
from beam_llm.tasks.truncate import Truncator
from tests.planning.support import word_model, words
from tests.support.jobs import read_jsonl, run_job

CONTEXT = 512
USABLE = CONTEXT - 4
CHAT_TOKENS = 3
LONG = " ".join(f"w{number % 10}" for number in range(10 * CONTEXT))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(word_model(tmp_path_factory.mktemp("model")))


@pytest.fixture
def server(server, model):
    server.root, server.max_model_len = model, CONTEXT
    return server


def test_only_the_column_is_cut_and_each_answer_has_room(generate, server):
    kept = " ".join(LONG.split()[: USABLE - CHAT_TOKENS - 2 - 100])
    cases = {
        "short": {"text": "w1 w2"},
        "long": {"text": LONG},
        "just fits": {"text": kept},
        "own limit": {"text": LONG, "params": {"max_new_tokens": 400}},
        "no room": {"text": LONG, "params": {"max_new_tokens": 505}},
        "list": {"text": LONG.split()},
        "null": {"text": None},
    }
    rows = generate(
        [{"id": name, **row} for name, row in cases.items()],
        prompt_template="Passage: {{ text }} Question:",
        truncate_column="text",
        params_column="params",
        max_new_tokens=100,
        keep_columns="id",
    )

    codes = {row["id"]: (row["model_output_error"] or "").partition(":")[0] for row in rows}
    assert {row["id"]: codes[row["id"]] or row["model_output_truncated"] for row in rows} == {
        "short": False,
        "long": True,
        "just fits": False,
        "own limit": True,
        "no room": "prompt_too_long",
        "list": "prompt_too_long",
        "null": "invalid_input",
    }
    used = set()
    for prompt, body in zip(server.prompts, server.requests, strict=True):
        first, *text, last = prompt.split()
        assert (first, last) == ("Passage:", "Question:")
        assert text == ["w1", "w2"] or LONG.startswith(" ".join(text))
        used.add(CHAT_TOKENS + 2 + len(text) + body["max_tokens"])
    assert used == {USABLE, CHAT_TOKENS + 4 + 100}


def test_each_prompt_cuts_to_its_own_room_and_a_rerun_pays_nothing(server, tmp_path):
    prompts = {
        "brief": {"prompt_template": "{{ text }} Question:", "max_new_tokens": 8},
        "full": {"prompt_template": "{{ text }} Question:", "max_new_tokens": 300},
        "named": {"prompt_column": "title"},
    }
    table = [{"title": f"t{count}", "text": LONG[: 3 * count]} for count in (10, 300, 5000)]
    options = {"prompts": prompts, "truncate_column": "text", "checkpoint_path": tmp_path / "kept"}

    for is_rerun in (False, True):
        server.requests.clear()
        run_job(table, tmp_path / "out.jsonl", endpoint=server.url, **options)
        rows = sorted(read_jsonl(tmp_path / "out.jsonl"), key=lambda row: row["title"])
        assert bool(server.requests) != is_rerun
        assert [(row["brief_truncated"], row["full_truncated"]) for row in rows] == [
            (False, False),
            (False, True),
            (True, True),
        ]
        assert [row["text"] for row in rows] == [row["text"] for row in table]
        assert "named_truncated" not in rows[0]


def test_a_plan_counts_the_cut_prompts(model):
    plan = functools.partial(
        beam_llm.plan, [{"prompt": LONG}], model, max_model_len=CONTEXT, max_new_tokens=8
    )
    cut = plan(truncate_column="prompt")

    assert plan().too_long_rows == 1
    assert (cut.too_long_rows, cut.cramped_rows, cut.fitting_model_len) == (0, 0, USABLE)


def test_a_text_over_the_templates_limit_is_cut_too(model):
    table = [{"text": LONG * 700}]
    plan = beam_llm.plan(table, model, prompt_template="{{ text }}", truncate_column="text")

    assert (plan.requests, plan.invalid_rows, plan.too_long_rows) == (1, 0, 0)


def test_an_engine_with_a_shorter_context_than_the_model_names_its_length(managed, model, tmp_path):
    options = managed.options(model_name=model, truncate_column="prompt")
    with pytest.raises(beam_llm.BeamLLMError, match=r"cuts rows to 4,096 tokens.*Set max_model_len=2048"):
        run_job([{"prompt": LONG}], tmp_path / "out.jsonl", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncate_column": "promt"}, 'would do nothing.*Did you mean "prompt"'),
        ({"truncate_column": "prompt", "messages_column": "prompt"}, "not a column of text"),
        ({"truncate_column": "other", "prompts": {"a": {}}}, "truncate_column would do nothing"),
        ({"prompts": {"a": {}, "b": {"truncate_column": "other"}}}, 'of prompt "b" would do nothing'),
        ({"truncate_column": "prompt", "max_new_tokens": 4096}, "leaves no room for a prompt"),
    ],
)
def test_a_wrong_setting_is_refused_at_launch(model, options, message):
    with pytest.raises(beam_llm.ConfigurationError, match=message):
        beam_llm.plan([{"prompt": "w1", "other": "w2"}], model, **options)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 300)), min_size=1, max_size=5))
def test_the_cut_fills_the_room_however_uneven_the_text(model, runs):
    options = EngineOptions.parse(model_name=model, max_model_len=100)
    truncator = Truncator.of("text", EngineSpec.resolve(options, "completions"))
    row = {"text": "".join(("x" * length + " ") * count for length, count in runs)}

    kept = truncator.fit(row, lambda values: f"{words(7, 0)} {values['text']}", answer_tokens=10)

    assert row["text"].startswith(kept["text"])
    assert len(kept["text"].split()) == min(len(row["text"].split()), 100 - 2 - 10 - 7 - 1)
    assert (kept is row) == (kept == row)
