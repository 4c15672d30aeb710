import io
import json
import sys

import deltalake
import pyarrow as pa
import pytest

import beam_llm
from beam_llm import ConfigurationError
from beam_llm.cli.main import main
from beam_llm.planning.result import Spread
from tests.models.folders import WEIGHTS, contents, fetch
from tests.planning.support import CONTEXT_FIRST, cache_of, questions, word_model, words
from tests.support.stand_in import MODEL, StandIn, error


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_it_counts_tokens_in_each_order(plan):
    result = plan(questions(), **cache_of(12))
    assert (result.rows, result.requests, result.spread) == (50, 50, Spread(47, 47, 47, 47))
    assert result.prompt_tokens == 50 * 47
    assert result.planned_tokens == result.floor_tokens == 10 * 40 + 50 * 7
    assert 2.5 * result.floor_tokens < result.input_order_tokens < result.prompt_tokens
    assert plan(questions()).input_order_tokens == result.floor_tokens


def test_the_prediction_follows_the_batching_options(plan):
    def planned(**options):
        return plan(questions(), **cache_of(12), **options).planned_tokens

    assert planned(prefix_batching="off") == plan(questions(), **cache_of(12)).input_order_tokens
    assert planned(prefix_column="context") == planned(prefix_batching="keyed") == 750
    assert planned(prefix_column="id") > 1500
    assert planned(prefix_batching="keyed", prefix_char_len=4, batch_size=5) == 750, "a table is still sorted"


def test_the_example_is_what_the_model_sees(plan):
    rows = [{"context": "w1", "question": "w2"}]
    assert (
        plan(rows, system_prompt="w3").example == "<s> system w3 user Passage: w1\n\nQuestion: w2 assistant"
    )
    assert plan(rows, chat_template="{{ messages | length }}").example == "1"


def test_only_completions_get_the_tokenizers_special_tokens(plan):
    rows, options = [{"prompt": "w1 w2"}], {"prompt_template": None}
    assert plan(rows, api="completions", **options).prompt_tokens == 3
    assert plan(rows, chat_template="{{ messages[0].content }}", **options).prompt_tokens == 2


def test_a_rows_text_cannot_drive_the_terminal_or_fill_it(plan):
    text = str(plan([{"context": "\x1b[2J" + words(2000, 0), "question": "w2"}]))
    assert "\x1b" not in text
    assert "characters left out" in text
    assert len(text) < 2500


def test_prefixes_form_a_tree(plan):
    rows = questions(2, 3) + [{"context": words(37, "large"), "question": f"w{n}"} for n in range(9)]
    (root,) = plan(rows, system_prompt=words(8, "system")).prefixes
    assert (root.requests, root.tokens) == (15, 12)
    assert [(child.requests, child.tokens) for child in root.children] == [(9, 50), (3, 50), (3, 50)]
    assert root.children[0].text.split() == [*words(37, "large").split(), "Question:"]


def test_duplicates_are_sent_once_unless_they_sample(plan):
    greedy, sampling = plan(questions() * 2), plan(questions() * 2, temperature=1)
    assert (greedy.requests, greedy.duplicate_rows, greedy.prompt_tokens) == (50, 50, 50 * 47)
    assert (sampling.requests, sampling.duplicate_rows) == (100, 0)


def test_invalid_rows_are_counted_and_explained(plan):
    rows = questions()
    result = plan([*rows, {"id": "new", "context": "w1"}, {**rows[0], "question": "w1"}], pk_column="id")
    assert (result.rows, result.requests, result.invalid_rows) == (52, 49, 3)
    assert "2 rows would fail with duplicate_key" in str(result)
    assert '"question" is null' in str(result)


def test_rows_that_the_chat_template_rejects_are_noted(plan):
    result = plan(questions(), chat_template="{{ raise_exception('no users here') }}")
    assert (result.example, result.planned_tokens) == (None, 0)
    assert "reject at least 50 requests, such as: chat template: no users here" in str(result)


def test_long_rows_come_with_the_length_that_fits_them(plan):
    rows = [{"prompt": words(count, count)} for count in (9, 10, 16, 17, 17, 30)]
    result = plan(rows, prompt_template=None, max_model_len=20)
    assert (result.too_long_rows, result.cramped_rows, result.fitting_model_len) == (3, 2, 41)
    assert result.planned_tokens == 12 + 13 + 19
    assert "max_model_len=41 would fit" in str(result)
    roomy = plan(rows, prompt_template=None, max_model_len=41)
    assert (roomy.too_long_rows, roomy.cramped_rows) == (0, 0)


def test_a_template_may_read_the_whole_row(plan):
    assert plan([{"a": "w1", "b": "w2"}], prompt_template="{{ row.values() | join(' ') }}").prompt_tokens == 5


def test_every_kind_of_table_gives_the_same_plan(plan, tmp_path):
    rows = questions()
    deltalake.write_deltalake(tmp_path / "table", pa.Table.from_pylist(rows))
    expected = plan(rows[:30], **cache_of(12))
    for table in (rows, write_rows(tmp_path / "in.jsonl", rows), f"delta:{tmp_path}/table"):
        assert plan(table, limit=30, **cache_of(12)) == expected


def test_an_empty_input_has_nothing_to_send(plan):
    assert str(plan([])) == "Rows      0: 0 to send, 0 duplicates, 0 already checkpointed, 0 invalid"


def test_it_sees_what_a_failed_run_left_in_its_checkpoint(model, tmp_path):
    rows, output = questions(), str(tmp_path / "out.jsonl")
    table = write_rows(tmp_path / "in.jsonl", [*rows, rows[-1]])
    with StandIn() as server:
        server.root = model
        server.intercept = lambda body, _: error(400, "no") if rows[0]["question"] in str(body) else None
        options = {"endpoint": server.url, "prompt_template": CONTEXT_FIRST, "max_error_rate": 0}
        with pytest.raises(beam_llm.JobError):
            beam_llm.run_inference(table, MODEL, output, **options)
        before = contents(tmp_path)
        resumed = beam_llm.plan(table, MODEL, output, **options)
        (root,) = (tmp_path / "home" / "checkpoints").iterdir()
        assert (resumed.requests, resumed.reused_rows, resumed.prompt_tokens) == (1, 50, 47)
        assert beam_llm.plan(table, MODEL, checkpoint_path=root, **options) == resumed
        assert beam_llm.plan(table, MODEL, output, **options, max_new_tokens=2).reused_rows == 0
        assert beam_llm.plan(table, MODEL, **options).reused_rows == 0
        assert contents(tmp_path) == before


def test_it_writes_nothing_and_fetches_no_weights(plan, model, hub, tmp_path):
    hub.add("acme/words", model)
    before = set(tmp_path.rglob("*"))
    places = {"checkpoint_path": tmp_path / "kept", "report": tmp_path / "report.json"}
    result = plan(questions(), model_name="acme/words", output_table=f"delta:{tmp_path}/out", **places)
    assert result.requests == 50
    assert set(tmp_path.rglob("*")) == before
    assert WEIGHTS not in hub.sent


def test_a_cached_model_needs_no_hub(plan, model, hub):
    hub.add("acme/words", model)
    fetch("acme/words")
    hub.close()
    assert plan(questions(), model_name="acme/words").planned_tokens == 750


@pytest.mark.parametrize(("file", "cause"), [(None, "has no tokenizer.json"), ({"model": 1}, "cannot load")])
def test_a_model_without_a_usable_tokenizer_names_the_cure(plan, tmp_path, file, cause):
    with pytest.raises(ConfigurationError, match=f"{cause}.*save_pretrained"):
        plan(questions(), model_name=word_model(tmp_path / "other", {"tokenizer.json": file}))


def test_a_stream_is_refused(plan):
    with pytest.raises(ConfigurationError, match="is a stream"):
        plan("projects/acme/subscriptions/tickets")


def test_the_command_prints_the_plan(model, tmp_path, capsys):
    table = write_rows(tmp_path / "in.jsonl", questions())
    flags = ["plan", "--input", table, "--model", model, "--runner", "DataflowRunner"]
    assert main([*flags, "--prompt-template", CONTEXT_FIRST]) == 0
    expected = beam_llm.plan(table, model, runner="DataflowRunner", prompt_template=CONTEXT_FIRST)
    assert capsys.readouterr().out == f"{expected}\n"
    assert main([*flags, "--prompt_column", "qestion"]) == 2
    assert 'Did you mean "question"?' in capsys.readouterr().err


def test_the_command_escapes_what_the_locale_cannot_print(model, tmp_path, monkeypatch):
    table = write_rows(tmp_path / "in.jsonl", [{"prompt": "Zoë"}])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["plan", "--input", table, "--model", model]) == 0
    assert rb"Zo\xeb" in sys.stdout.buffer.getvalue()
