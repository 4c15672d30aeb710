"""A checkpoint that the release wrote still answers its rows, under the same row ids."""

import sys

import pytest

from tests.release.request_cases import ENDPOINT_CASES, KEYED, MANAGED_CASES
from tests.release.server import MODEL
from tests.release.support import comparable, frozen, generate, released_rows, restore

STREAM_CASES = [name for name in ENDPOINT_CASES if name.startswith("stream_")]


@pytest.fixture
def rerun(server, tmp_path):
    def run(name, rows=None, **changes):
        case = ENDPOINT_CASES[name]
        server.json_answer = case.json_answer or server.json_answer
        checkpoint = str(restore(f"checkpoints/{name}", tmp_path))
        options = {"endpoint": server.url, "checkpoint_path": checkpoint, **case.options, **changes}
        return generate(rows or case.rows, MODEL, **options)

    return run


def answers(rows, key="prompt"):
    return {row[key]: row["model_output"] for row in rows}


@pytest.mark.parametrize("name", [name for name in ENDPOINT_CASES if name not in STREAM_CASES])
def test_a_rerun_sends_nothing_and_gives_the_stored_rows(name, rerun, server):
    rows = rerun(name)

    assert server.row_prompts == []
    assert comparable(rows) == released_rows(name)


@pytest.mark.parametrize("name", STREAM_CASES)
def test_a_stream_formatters_stored_results_are_used(name, rerun, server):
    rows = rerun(name)

    assert [row["model_output"] for row in rows] == ["t1 t2", "t1 t2"]
    # The fingerprint covers the formatter's bytecode, and the fixture has that of Python 3.11.
    if sys.version_info[:2] == (3, 11):
        assert server.row_prompts == []
        assert comparable(rows) == released_rows(name)


@pytest.mark.parametrize("name", MANAGED_CASES)
def test_a_managed_engines_stored_answers_and_refusals_are_used(name, engine, home, tmp_path):
    case = MANAGED_CASES[name]
    restore("model_cache", home / "models")
    checkpoint = str(restore(f"checkpoints/{name}", tmp_path))
    commit = frozen("models.json")["commits"][case.options["model_name"]]

    rows = generate(case.rows, revision=commit, checkpoint_path=checkpoint, **case.options)

    # An engine that was asked would have put "live" in its answer or its refusal.
    assert comparable(rows) == released_rows(name)
    assert [row for row in rows if "live" in (row["model_output_error"] or "")] == []


def test_only_a_new_row_is_sent(rerun, server):
    rows = rerun("greedy", [{"prompt": "Q: one", "new_column": 1}, {"prompt": "Q: new"}])

    assert server.row_prompts == ["Q: new"]
    assert answers(rows) == {"Q: one": "stored Q: one", "Q: new": "live Q: new"}


def test_a_higher_limit_sends_only_the_answer_that_was_cut_off(rerun, server):
    rows = rerun("cut_off", max_new_tokens=16)

    assert server.row_prompts == ["Q: long"]
    assert answers(rows) == {"Q: short": "stored Q: short", "Q: long": "live Q: long"}


def test_one_more_identical_sampled_row_is_one_more_request(rerun, server):
    rows = rerun("sampled", [*ENDPOINT_CASES["sampled"].rows, "Q: same"])

    assert server.row_prompts == ["Q: same"]
    assert set(comparable(rows)) > set(released_rows("sampled"))


def test_a_sampled_answer_follows_its_key_when_another_column_changes(rerun, server):
    rows = rerun("sampled_with_key", [{**row, "part": "b"} for row in KEYED])

    assert server.row_prompts == []
    assert comparable({**row, "part": "a"} for row in rows) == released_rows("sampled_with_key")


def test_another_model_behind_the_endpoint_gets_no_stored_answer(rerun, server):
    server.root = "other weights"

    assert answers(rerun("greedy", ["Q: one"])) == {"Q: one": "live Q: one"}
