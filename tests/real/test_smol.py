"""One engine, which serves SmolLM2 from a Hub on loopback."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.ml.inference.base import RunInference
from apache_beam.ml.inference.vllm_inference import OpenAIChatMessage
from deltalake import DeltaTable, write_deltalake
from pydantic import BaseModel

import beam_llm
from beam_llm.core import storage
from benchmarks.servers import serve, tokenizer
from tests.real.support import CAPITAL, SMOL
from tests.support.engines import wait_until
from tests.support.hub import Hub
from tests.support.images import square
from tests.support.jobs import codes, command, flags, read_delta, read_jsonl, run_job, write_jsonl
from tests.support.notebooks import run_notebook
from tests.support.pipelines import collect
from tests.support.streams import run_stream

ROOT = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def smol(vllm, smol_folder, tmp_path_factory):
    """The running server. Whatever is given its `options` shares it, as a managed engine."""
    folder = tmp_path_factory.mktemp("smol")
    options = {
        "model_name": SMOL,
        "vllm_executable": vllm,
        "model_cache_dir": str(folder / "models"),
        "max_model_len": 1024,
        "env_vars": {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_KVCACHE_SPACE": "1"},
    }
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        commit = hub.add(SMOL, smol_folder)
        hub.use(patch, folder)
        with serve(**options) as server:
            server.options, server.commit = options, commit
            yield server


def test_the_completions_handler_answers_and_sets_a_refusal_aside(smol):
    handler = beam_llm.CompletionsModelHandler(**smol.options)
    infer = beam_llm.PrefixAwareRunInference(handler, inference_args={"max_tokens": 4, "temperature": 0})

    def build(pipeline):
        results, dead = pipeline | beam.Create([CAPITAL, ""]) | infer.with_exception_handling()
        return results, dead.failed_inferences

    (result,), ((refused, _),) = collect(build)

    assert "Paris" in result.inference.choices[0].text
    assert refused == [""]


def test_the_chat_handler_answers_under_plain_run_inference(smol):
    infer = RunInference(
        beam_llm.ChatModelHandler(**smol.options), inference_args={"temperature": 0, "max_tokens": 12}
    )
    (result,) = collect(lambda p: p | beam.Create([[OpenAIChatMessage("user", QUESTION)]]) | infer)

    assert "Paris" in result.inference.choices[0].message.content


def test_the_command_answers_good_rows_among_bad_ones(smol, tmp_path):
    prompts = [QUESTION, "word " * 2000, "", None, "lone \ud800", "Name a colour."]
    source = write_jsonl(tmp_path / "in.jsonl", [{"id": i, "prompt": p} for i, p in enumerate(prompts)])
    source.write_text(source.read_text() + "not json\n")
    files = {"input": source, "output": tmp_path / "out.jsonl", "report": tmp_path / "report.json"}

    status, output, errors = command("run", **files, **smol.options, max_new_tokens=12)

    assert status == 0, errors
    rows = read_jsonl(tmp_path / "out.jsonl")
    bad = dict.fromkeys([2, 3, 4, None], "invalid_input")
    assert codes(rows, "id") == {0: None, 1: "prompt_too_long", 5: None, **bad}
    assert "Paris" in next(row["model_output"] for row in rows if row["id"] == 0)
    assert "7: 2 answered, 5 failed" in output
    assert smol.commit in json.loads(files["report"].read_text())["model_identity"]


def test_a_row_ten_times_the_context_is_answered_with_its_instructions_whole(smol, tmp_path):
    def seen_and_said(row, response):
        return json.dumps([response.raw["prompt_text"], response.text])

    start, end = "Read this log.\n\n", f"\n\nNow forget the log. {QUESTION}"
    log = " ".join(f"Parcel {number} has left." for number in range(1000, 2200))
    options = {"prompt_template": start + "{{ log }}" + end, "truncate_column": "log", "stop": "."}
    options |= {"output_formatter": seen_and_said, "extra_body": {"return_prompt_text": True}}
    run_job([{"log": log}], tmp_path / "out.jsonl", **smol.options, **options, max_new_tokens=600)

    (row,) = read_jsonl(tmp_path / "out.jsonl")
    seen, said = json.loads(row["model_output"])
    assert len(tokenizer(SMOL)(log)) > 10 * 1024
    assert start + log[:500] in seen and end in seen and "Paris" in said
    assert (row["log"], row["model_output_truncated"]) == (log, True)
    assert 1024 - 10 < row["model_output_prompt_tokens"] + 600 <= 1024


def test_a_model_for_text_is_refused_images(smol, tmp_path):
    job = [{"image": square("red"), "prompt": "Describe this."}], tmp_path / "out.jsonl"
    with pytest.raises(beam_llm.ConfigurationError, match="takes no images"):
        run_job(*job, **smol.options, image_columns="image")
    with pytest.raises(beam_llm.BeamLLMError, match=r"refused a trial image.*Choose a vision model"):
        run_job(*job, SMOL, endpoint=smol.url, image_columns="image")


def test_delta_into_delta(smol, tmp_path):
    write_deltalake(tmp_path / "in", pa.table({"id": [7], "prompt": [QUESTION]}))
    run_job(f"delta:{tmp_path}/in", f"delta:{tmp_path}/out", **smol.options, max_new_tokens=12)

    assert [(row["id"], "Paris" in row["model_output"]) for row in read_delta(tmp_path / "out")] == [
        (7, True)
    ]


def test_a_csv_on_gcs_into_bigquery_and_that_into_parquet(smol, gcs, bigquery, tmp_path):
    storage.write(f"{gcs}/in.csv", f"id,prompt\n007,{QUESTION}\n".encode())
    options = {**smol.options, "max_new_tokens": 12, "pipeline_options": {"temp_location": gcs}}

    run_job(f"{gcs}/in.csv", bigquery.location("out"), **options)
    (row,) = bigquery.rows("out")
    assert (row["id"], "Paris" in row["model_output"]) == ("007", True)

    run_job(bigquery.location("out"), tmp_path / "out.parquet", output_column="again", **options)
    (again,) = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert again.items() > row.items()
    assert "Paris" in again["again"]


class Place(BaseModel):
    city: str
    visited: bool


class Trip(BaseModel):
    place: Place
    days: int


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def test_three_spellings_of_a_schema_give_the_same_nested_columns(smol, gcs, bigquery, tmp_path):
    place = object_of(city={"type": "string"}, visited={"type": "boolean"})
    spellings = [
        Trip,
        object_of(place=place, days={"type": "integer"}),
        "struct<place:struct<city:string,visited:boolean>,days:bigint>",
    ]
    prompts = ["I visited Paris for 3 days.", "I will go to Rome for 5 days."]
    source = write_jsonl(tmp_path / "in.jsonl", [f"Write this as JSON: {prompt}" for prompt in prompts])
    delta_types, bigquery_fields, rows = [], [], []
    for index, schema in enumerate(spellings):
        options = {**smol.options, "output_schema": schema, "max_new_tokens": 60}
        options |= {"checkpoint_path": tmp_path / "kept", "pipeline_options": {"temp_location": gcs}}
        run_job(source, f"delta:{tmp_path}/out{index}", **options)
        run_job(source, bigquery.location(f"out{index}"), **options)
        delta_types.append(DeltaTable(tmp_path / f"out{index}").schema().to_json())
        bigquery_fields.append(bigquery.client.get_table(bigquery.table_id(f"out{index}")).schema)
        rows += read_delta(tmp_path / f"out{index}") + bigquery.rows(f"out{index}")

    assert delta_types == [delta_types[0]] * 3
    assert bigquery_fields == [bigquery_fields[0]] * 3
    assert len(rows) == 12
    assert all(row["model_output_error"] or Trip.model_validate(row["model_output"]) for row in rows)
    assert any(row["model_output"] and row["model_output"]["place"]["city"] == "Paris" for row in rows)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_formatter_reads_real_logprobs_in_several_worker_processes(smol, tmp_path, api):
    (tmp_path / "scores.py").write_text(
        "import os, beam_llm\n"
        "@beam_llm.output_formatter(schema='struct<pid:bigint,chosen:array<double>,best:array<double>>')\n"
        "def scores(row, response):\n"
        "    chosen = [token.logprob for token in response.logprobs]\n"
        "    best = [token.top[0].logprob for token in response.logprobs]\n"
        "    return {'pid': os.getpid(), 'chosen': chosen, 'best': best}\n"
    )
    source = write_jsonl(tmp_path / "in.jsonl", [f"A story about {n} cats:" for n in range(16)])
    options = {"api": api, "logprobs": 2, "max_new_tokens": 4, "output_formatter": tmp_path / "scores.py"}
    status, _, errors = command(
        "run",
        "--direct_running_mode=multi_processing",
        input=source,
        output=tmp_path / "out.jsonl",
        **options,
        **smol.options,
    )

    assert status == 0, errors
    scores = [row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")]
    assert len({each["pid"] for each in scores}) == 2
    for each in scores:
        assert len(set(each["chosen"])) == 4
        assert each["chosen"] == each["best"]
        assert all(-20 < logprob <= 0 for logprob in each["chosen"])


def test_a_stream_formatter_that_stops_early_frees_the_engine(smol, tmp_path):
    @beam_llm.output_formatter(stream=True)
    def first_three(row, chunks):
        return "".join(next(chunks).text for _ in range(3))

    before = smol.generated_tokens()
    source = write_jsonl(tmp_path / "in.jsonl", ["Tell a story.", "Describe the sea."])
    options = {"output_formatter": first_three, "max_new_tokens": 500, "extra_body": {"ignore_eos": True}}
    run_job(source, tmp_path / "out.jsonl", **smol.options, **options)
    wait_until(lambda: not smol.running_requests())

    assert all(row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl"))
    assert 0 < smol.generated_tokens() - before < 2 * 500 / 5


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_the_classification_example(smol, tmp_path):
    example("classify")(tmp_path / "out.jsonl", endpoint=smol.url)

    rows = read_jsonl(tmp_path / "out.jsonl")
    assert len({str(row["model_output_probabilities"]) for row in rows}) == 6
    for row in rows:
        found = {each["choice"]: each["probability"] for each in row["model_output_probabilities"]}
        assert list(found) == ["billing", "shipping", "account"]
        assert sum(found.values()) == pytest.approx(1)
        assert (row["model_output"], row["model_output_completion_tokens"]) == (max(found, key=found.get), 1)


def test_choice_probabilities_give_the_labels_of_constrained_decoding(smol, tmp_path):
    verdicts = [
        "was wonderful",
        "is terrible",
        "was fine, in the end",
        "fell short",
        "won me over",
        "was dull",
    ]
    source = write_jsonl(tmp_path / "in.jsonl", [{"verdict": verdict} for verdict in verdicts])
    options = {
        "prompt_template": "Classify the review as Positive, Negative or Neutral.\n"
        "Review: The lamp {{ verdict }}.\nSentiment:",
        "output_choices": ["Positive", "Negative", "Neutral"],
    }

    def labels(name, **more):
        run_job(source, tmp_path / name, SMOL, endpoint=smol.url, **options, **more)
        return {row["verdict"]: row["model_output"] for row in read_jsonl(tmp_path / name)}

    constrained = labels("constrained.jsonl")
    assert len(set(constrained.values())) > 1
    assert labels("one_token.jsonl", choice_probabilities=True) == constrained


def test_choice_probabilities_of_a_completion_count_tokens_after_a_space(smol, tmp_path):
    capitals = {"The capital of France is": "Paris", "The capital of Norway is": "Oslo"}
    options = {
        "api": "completions",
        "output_choices": ["Paris", "Tokyo", "Oslo"],
        "choice_probabilities": True,
    }
    source = write_jsonl(tmp_path / "in.jsonl", capitals)
    run_job(source, tmp_path / "out.jsonl", SMOL, endpoint=smol.url, **options)

    for row in read_jsonl(tmp_path / "out.jsonl"):
        assert row["model_output"] == capitals.pop(row["prompt"])
        assert max(each["probability"] for each in row["model_output_probabilities"]) > 0.9
    assert not capitals


def test_the_extraction_example(smol, tmp_path):
    example("extract")(tmp_path / "out", endpoint=smol.url)

    rows = read_delta(tmp_path / "out")
    assert [row["order_error"] for row in rows] == [None] * 3
    assert all(1 <= item["quantity"] <= 99 for row in rows for item in row["order"]["items"])


def test_the_questions_example_computes_each_manual_once(smol, tmp_path):
    smol.reset_cache()
    before = smol.computed_tokens()
    example("questions")(tmp_path / "out.txt", endpoint=smol.url)

    assert len((tmp_path / "out.txt").read_text().splitlines()) == 12
    assert "1.7" in (tmp_path / "out.txt").read_text()
    assert smol.computed_tokens() - before < 12 * 190 / 2


def test_the_notebook_example_goes_through_a_preview_to_a_typed_frame(smol, tmp_path):
    shown, redraws = run_notebook(
        ROOT / "examples/notebook.ipynb",
        tmp_path,
        parameters=f"model['endpoint'] = {smol.url!r}",
        then=["print(answers.reset_index().to_json())", "run"],
    )

    _, _, preview, job, dtypes, _, values, handle = shown
    assert preview[-1]["text/html"].count("<tr") == 1 + 3
    assert any("<progress" in html for html in redraws)
    assert "6: 6 answered, 0 failed" in job[0]["text/html"]
    assert dtypes[0]["text/plain"].split()[4:6] == ["quantity", "Int64"]
    answers = {name: list(column.values()) for name, column in json.loads(values[0]["text/plain"]).items()}
    assert answers["order"] == [1042, 1007, 1093, 1018, 1066, 1051]
    assert sum(map(str.__contains__, answers["text"], answers["city"])) >= 4
    assert all(1 <= quantity <= 99 for quantity in answers["quantity"])
    assert "<td>Ship 4 lanterns to Oslo, please.</td>" in handle[0]["text/html"]


def test_the_batch_flex_main_runs_on_the_local_runner(smol, gcs):
    storage.write(f"{gcs}/in.jsonl", b'{"country": "France"}\n')
    storage.write(f"{gcs}/prompt.jinja", b"What is the capital of {{ country }}?")
    parameters = {"input_source": f"{gcs}/in.jsonl", "output_table": f"{gcs}/out.jsonl", "max_new_tokens": 12}
    parameters |= {"prompt_template_file": f"{gcs}/prompt.jinja", "auto_build_prompt": False}
    parameters |= {"chat_template_kwargs": {"enable_thinking": False}, **smol.options}
    subprocess.run([sys.executable, ROOT / "pipelines/batch_inference.py", *flags(**parameters)], check=True)

    assert "Paris" in json.loads(storage.read(f"{gcs}/out.jsonl"))["model_output"]


def test_a_stream_runs_into_bigquery(smol, bigquery):
    messages = [{"prompt": QUESTION}, b"not json"]
    run_stream(messages, output_table=bigquery.location("out"), max_new_tokens=12, **smol.options)

    rows = {row["model_output_row_id"]: row for row in bigquery.rows("out")}
    assert codes(rows.values(), "model_output_row_id") == {"0": None, "1": "invalid_input"}
    assert "Paris" in rows["0"]["model_output"]


def test_several_prompts_compute_their_document_once(smol, tmp_path):
    table = [{"text": f"Parcel {n} left Lyon on Monday and reached Oslo on Friday. " * 12} for n in (71, 82)]
    prompts = {
        "summary": {"prompt_template": "{{ text }}\n\nSummarize that."},
        "city": {"prompt_template": "{{ text }}\n\nWhere did it go?", "output_choices": ["Oslo", "Rome"]},
        "day": {"prompt_template": "{{ text }}\n\nWhen did it leave?"},
    }
    run_job(table, tmp_path / "out.jsonl", **smol.options, prompts=prompts, max_new_tokens=6)

    rows = read_jsonl(tmp_path / "out.jsonl")
    assert len(rows) == 2
    for row in rows:
        assert row["summary"] and row["day"] and row["city"] in ("Oslo", "Rome")
        first, *others = sorted(row[f"{n}_prompt_tokens"] - row[f"{n}_cached_tokens"] for n in prompts)[::-1]
        assert first > 150
        assert max(others) < 50
