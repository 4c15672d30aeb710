import itertools
import json

import pytest

import beam_llm
from beam_llm import ConfigurationError
from tests.planning.support import CONTEXT_FIRST, cache_of, questions, word_model
from tests.support.adapters import write_adapter
from tests.support.jobs import read_jsonl, run_job
from tests.support.stand_in import MODEL


@pytest.fixture
def adapters(tmp_path):
    return {"legal": write_adapter(tmp_path / "legal"), "7": write_adapter(tmp_path / "a,b=c", r=24)}


def test_each_row_gets_its_adapter_and_new_weights_get_no_old_answers(managed, adapters, tmp_path):
    names = ["legal", " legal ", 7, 7.0, None, float("nan"), "", managed.model, "Legal"]
    options = managed.options(adapters=adapters, adapter_column="by", checkpoint_path=tmp_path / "kept")
    options["output_formatter"] = lambda row, response: response.raw["model"]

    def run():
        rows = [{"n": n, "prompt": "Q", "by": name} for n, name in enumerate(names)]
        (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        report = run_job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", **options)
        return report, sorted(read_jsonl(tmp_path / "out.jsonl"), key=lambda row: row["n"])

    report, rows = run()
    arguments = managed.starts[0]["arguments"][:-2]  # Without the port.
    served = {each["path"]: each["name"] for each in map(json.loads, arguments[-2:])}
    legal, seventh = (served[str(folder)] for folder in adapters.values())
    assert [row["model_output"] for row in rows] == [*[legal] * 2, *[seventh] * 2, *[managed.model] * 4, None]
    assert 'invalid_input: "by" is "Legal"' in rows[-1]["model_output_error"]
    assert 'Did you mean "legal"' in rows[-1]["model_output_error"]
    assert " ".join(arguments[-8:-2]) == "--enable-lora --max-loras 2 --max-lora-rank 32 --lora-modules"
    assert (report["requests"], report["adapters"].keys()) == (3, adapters.keys())

    write_adapter(adapters["legal"], seed=1)
    report, rows = run()
    assert (report["requests"], report["reused_rows"]) == (1, 6)
    assert rows[0]["model_output"].startswith("legal@") and rows[0]["model_output"] != legal


@pytest.mark.parametrize("options", [{}, {"prefix_column": "topic"}])
def test_rows_are_ordered_by_adapter_and_then_by_prefix(server, tmp_path, options):
    server.adapters = {"a-v1": "/adapters/a", "b-v3": "/adapters/b"}
    grid = itertools.product(range(3), "xyz", ["a", "b", None])
    rows = [{"topic": topic, "prompt": f"{topic * 200} {n}", "by": name} for n, topic, name in grid]
    options |= {"endpoint": server.url, "adapters": '{"a": "a-v1", "b": "b-v3"}', "adapter_column": "by"}
    run_job(rows, tmp_path / "out.jsonl", **options, max_in_flight=1)

    models = [body["model"] for body in server.requests]
    assert sorted(name for name, _ in itertools.groupby(models)) == ["a-v1", "b-v3", MODEL]
    assert len(list(itertools.groupby(zip(models, (text[0] for text in server.prompts), strict=True)))) == 9
    assert len(models) == 27


def test_a_sole_adapter_answers_every_prompt_of_every_row(server, tmp_path):
    server.adapters = {"a-v1": "/adapters/a"}
    prompts = {"one": {}, "two": {"prompt_template": '{{ prompt }} "model":"stand-in"'}}
    run_job(
        [{"prompt": "Q"}],
        tmp_path / "out.jsonl",
        endpoint=server.url,
        adapters={"a": "a-v1"},
        prompts=prompts,
    )
    assert [body["model"] for body in server.requests] == ["a-v1"] * 2
    assert sorted(server.prompts) == ["Q", 'Q "model":"stand-in"']


def test_a_plan_shares_no_prefix_between_adapters(adapters, tmp_path):
    rows = [{**row, "by": name} for row in questions() for name in ("legal", "7")]
    options = {"prompt_template": CONTEXT_FIRST, "adapters": adapters, "adapter_column": "by", **cache_of(12)}
    plan = beam_llm.plan([*rows, {**rows[0], "by": "other"}], word_model(tmp_path / "model"), **options)
    assert (plan.requests, plan.invalid_rows) == (100, 1)
    assert plan.planned_tokens == plan.floor_tokens == 2 * (10 * 40 + 50 * 7)


def test_what_cannot_work_is_refused_before_an_engine_starts(managed, adapters, server, tmp_path):
    one = {"adapters": {"legal": adapters["legal"]}}
    wide = word_model(tmp_path / "wide")
    for options, message in [
        ({"adapter_column": "by"}, "adapter_column would do nothing without adapters"),
        ({"adapters": {}}, "one or more names"),
        ({**one, "task": "embed"}, "serve only generation"),
        ({"adapters": adapters}, "give adapter_column"),
        ({**one, "adapter_column": "bye"}, 'Did you mean "by".*named by adapter_column'),
        ({"adapters": {"a": tmp_path / "gone"}}, 'adapter "a": ".*gone" does not exist'),
        ({"model_name": adapters["legal"]}, "is an adapter. Name it in adapters"),
        ({**one, "flags": {"lora-modules": ["a=b"]}}, "both name adapters"),
        ({**one, "model_name": wide}, 'adapter "legal": it is for a model whose hidden size is 8'),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            run_job([{"prompt": "Q", "by": "legal"}], tmp_path / "out.jsonl", **managed.options(**options))
    with pytest.raises(ConfigurationError, match=r'adapter "a": .* does not serve "a-v1"'):
        run_job([{"prompt": "Q"}], tmp_path / "out.jsonl", endpoint=server.url, adapters={"a": "a-v1"})
    assert (managed.starts, server.requests) == ([], [])


def test_an_adapters_own_chat_template_is_pointed_out(adapters, tmp_path, caplog):
    (adapters["legal"] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    beam_llm.plan([{"prompt": "w1"}], word_model(tmp_path / "model"), adapters={"legal": adapters["legal"]})
    assert 'The adapter "legal" was saved with another chat template' in caplog.text
