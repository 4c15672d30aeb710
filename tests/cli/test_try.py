"""`beam-llm try` and `preview`."""

import re
import subprocess
import sys

import pytest

import beam_llm
from beam_llm import ConfigurationError
from beam_llm.cli.main import main
from beam_llm.planning import survey
from tests.planning.support import word_model
from tests.support.images import square
from tests.support.jobs import flags, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, answer_to

pytestmark = pytest.mark.usefixtures("own_engines")


def test_a_job_with_the_same_sample_sends_and_writes_what_was_tried(server, tmp_path, home):
    rows = [
        {"id": number, "shop": f"shop {number % 3} " * 30, "text": f"w{number}"} for number in range(3000)
    ]
    job = {
        "input_source": write_jsonl(tmp_path / "in.jsonl", rows),
        "model_name": MODEL,
        "endpoint": server.url,
    }
    job |= {"output_table": tmp_path / "out.jsonl", "field_columns": ["text", "shop"]}
    job["prompts"] = {name: {"prompt_template": "{{ fields }}\n" + name} for name in ("mood", "topic")}

    tried = beam_llm.preview(**job)
    sent = sorted(server.requests, key=str)
    assert [path.name for path in (*tmp_path.iterdir(), *home.iterdir())] == ["in.jsonl"]
    server.requests.clear()
    run_job(**job, sample=5)

    assert len(sent) == 10 and sorted(server.requests, key=str) == sent
    assert server.prompts[0].startswith("shop: "), "the fields are in the whole job's order"
    assert sorted(read_jsonl(job["output_table"]), key=lambda row: row["id"]) == tried.rows
    assert tried.to_pandas()["id"].max() > 1000

    write_jsonl(job["output_table"], ["a real result"])
    with pytest.raises(ConfigurationError, match="only 5 rows, because of sample"):
        run_job(**job, sample=5)


def test_it_shows_prompts_answers_and_errors_as_text(server, capsys):
    prompts = ["<script>\x1b[2J", "!LONG", "too long " * 1000, None]
    options = {"endpoint": server.url, "system_prompt": "Be brief.", "max_new_tokens": 9}

    tried = beam_llm.preview([{"prompt": prompt} for prompt in prompts], MODEL, **options)

    shown = sorted(capsys.readouterr().out.split("\n\n"))
    assert shown[0].splitlines() == [
        "Row       1 of 4",
        "System    | Be brief.",
        "Prompt    | <script>\\x1b[2J",
        "Answer    | answer to Be brief.",
        "          | <script>\\x1b[2J",
        "Tokens    6 prompt (3 from cache), 4 generated",
    ]
    assert shown[1].endswith("9 generated, cut off at max_new_tokens")
    assert "characters left out" in shown[2] and "Error     | prompt_too_long: " in shown[2]
    assert "Input     | prompt: null\nError     | invalid_input: " in shown[3]
    assert shown[4] == "Tried     4: 2 answered, 2 failed\n"
    assert "&lt;script&gt;" in tried._repr_html_() and "<script>" not in tried._repr_html_()


def test_it_shows_the_other_tasks(server, tmp_path, capsys):
    def shown(rows, **options):
        assert beam_llm.preview(rows, MODEL, endpoint=server.url, **options).error_rows == 0
        return capsys.readouterr().out

    pair = {"query_column": "query", "document_column": "document"}
    assert re.search(r"Prompt +\| a\nAnswer +\| \[.+\]", shown([{"prompt": "a"}], task="embed"))
    assert re.search(
        r"\| a\n +\| b\nAnswer +\| -?\d", shown([{"query": "a", "document": "b"}], task="score", **pair)
    )
    assert '| probabilities: [{"choice": ' in shown([{"prompt": "a"}], task="classify")
    body = {"model": MODEL, "messages": [{"role": "user", "content": "a"}]}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    text = shown(write_jsonl(tmp_path / "batch.jsonl", [line]), input_format="openai_batch")
    assert f"Prompt    | a\nAnswer    | {answer_to('a')}" in text
    image = square("red")
    text = shown([{"prompt": "Which colour?", "photo": image}], image_columns="photo")
    assert f'Input     | photo: "{len(image)} bytes"' in text and "| [image_url]" in text


def test_the_command_shows_an_answer_while_another_is_awaited_and_loads_no_beam(server, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["!SLOW", "quick"])
    words = flags(input=source, model=MODEL, endpoint=server.url, output=tmp_path / "out.jsonl")
    command = [sys.executable, "-X", "importtime", "-m", "beam_llm", "try", *words]
    with (
        (tmp_path / "imports").open("w") as imports,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=imports, text=True) as process,
    ):
        answer = next((line for line in process.stdout if line.startswith("Answer")), None)
        process.kill()

    assert answer == f"Answer    | {answer_to('quick')}\n"
    loaded = {line.rpartition("|")[2].strip() for line in (tmp_path / "imports").read_text().splitlines()}
    assert loaded & {"pyarrow", "apache_beam", "google.cloud.bigquery", "deltalake"} == {"pyarrow"}


def test_try_leaves_its_engine_for_the_next_try_and_a_job(managed, tmp_path, capsys):
    words = flags(input=write_jsonl(tmp_path / "in.jsonl", ["a", "b"]), **managed.options())

    assert main(["try", *words]) == 0
    assert "stays warm for 10 minutes. To stop it now: beam-llm engine stop" in capsys.readouterr().err
    assert main(["try", *words, "--prompt_template={{ prompt }}?", "--runner=DataflowRunner"]) == 0
    assert run_job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", **managed.options())["rows"] == 2
    assert len(managed.starts) == 1 and managed.survivors()

    assert main(["try", *words, "--prompt_template={{ prompt * 9000 }}", "--keep_engine_secs=0"]) == 1
    assert len(managed.starts) == 1 and managed.survivors() == []


def test_the_estimate_is_for_the_whole_job_and_names_its_engine(server, tmp_path, monkeypatch, capsys):
    server.root = str(word_model(tmp_path / "model"))
    rows = [f"w{number % 10} " * 40 + f"w{number}" for number in range(300)]
    job = {
        "input_source": write_jsonl(tmp_path / "in.jsonl", rows),
        "model_name": MODEL,
        "endpoint": server.url,
    }
    plan = beam_llm.plan(**job)

    estimate = beam_llm.preview(**job, estimate=True, hourly_cost=3).estimate

    assert (estimate.rows, estimate.generated_tokens) == (300, (1200, 1200))
    assert (estimate.prompt_tokens, estimate.computed_tokens) == (plan.prompt_tokens, plan.planned_tokens)
    assert estimate.cost == pytest.approx([3 * hours for hours in estimate.hours])
    assert f"Estimate  300 rows on the server at {server.url}\n" in capsys.readouterr().out
    timed = server.prompts[5:]
    assert len(set(timed)) == len(timed) >= 40

    monkeypatch.setattr(survey, "MAX_ROWS", 100)
    assert beam_llm.preview(**job, estimate=True).estimate.generated_tokens == (1200, 1200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hourly_cost": 2}, "hourly_cost would do nothing without estimate"),
        ({"keep_engine_secs": 60}, "keep_engine_secs would do nothing with endpoint"),
        ({"sample": 0}, "sample: .* greater than 0"),
        ({"estimat": True}, 'Did you mean "estimate"'),
        ({"input_source": []}, "no rows to try"),
        ({"input_source": "projects/some-project/subscriptions/rows"}, "is a stream"),
    ],
)
def test_wrong_options_are_refused_before_any_request(server, options, message):
    with pytest.raises(ConfigurationError, match=message):
        beam_llm.preview(
            **{"input_source": [{"prompt": "a"}], **options}, model_name=MODEL, endpoint=server.url
        )

    assert server.requests == []
