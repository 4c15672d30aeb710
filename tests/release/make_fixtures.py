"""Makes `fixtures/` with the released code, and refuses to run on any other.

    git worktree add ../release c72761a && cp -r tests/release ../release/tests && cd ../release
    PYTHONPATH=$PWD python -m pytest tests/release/make_fixtures.py

It runs under pytest for the sake of the emulators. Add a case with `-k`, and leave the others as they are.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from google.cloud import bigquery

import beam_llm
from tests.release import run_cases
from tests.release.input_cases import INPUT_CASES, run_case
from tests.release.models import PLAIN, THINKER, write_model
from tests.release.request_cases import ENDPOINT_CASES, MANAGED_CASES
from tests.release.run_cases import OUTPUTS, RUN_ID, UNFINISHED, append
from tests.release.server import MODEL, Server
from tests.release.signatures import parameters
from tests.release.support import (
    FIXTURES,
    HASH_OF,
    ROOT,
    Engine,
    command,
    comparable,
    frozen,
    generate,
    read_jsonl,
    released_rows,
    restore,
    wait_until,
)
from tests.support.hub import Hub

RELEASE = "c72761a"


@pytest.fixture(scope="module", autouse=True)
def released_code():
    assert Path(beam_llm.__file__).is_relative_to(ROOT)
    subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "beam_llm"], cwd=ROOT, check=True)


@pytest.fixture
def server():
    with Server(label="stored") as running:
        yield running


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    return Engine(tmp_path_factory.mktemp("engine"), monkeypatch, "stored")


def store(folder, name):
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    shutil.copytree(folder, FIXTURES / name)


def store_json(value, name):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


def store_rows(rows, name, folder=None):
    portable = []
    for row in rows:
        if folder and str(folder) in (error := row["model_output_error"] or ""):
            row = {**row, "model_output_row_id": HASH_OF + error.replace(str(folder), "FOLDER")}
        portable.append(row)
    (FIXTURES / "rows").mkdir(exist_ok=True)
    (FIXTURES / "rows" / f"{name}.jsonl").write_text("".join(f"{row}\n" for row in comparable(portable)))
    assert released_rows(name, folder) == comparable(rows)


def test_store_the_model_cache(tmp_path, monkeypatch, engine):
    commits = {}
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path)
        for name in (PLAIN, THINKER):
            commits[name] = hub.add(name, write_model(tmp_path / name, name))
            generate(["Q: one"], name, model_cache_dir=str(tmp_path / "cache"))
    local = write_model(tmp_path / "local")
    report = beam_llm.run_inference(
        [{"prompt": "Q: one"}], str(local), str(tmp_path / "o.jsonl")
    ).get_result()
    store(tmp_path / "cache", "model_cache")
    store_json({"commits": commits, "local_digest": report["model_identity"].split("@")[-1]}, "models.json")


@pytest.mark.parametrize("name", ENDPOINT_CASES)
def test_store_requests_to_an_endpoint(name, server, tmp_path):
    case = ENDPOINT_CASES[name]
    server.json_answer = case.json_answer or server.json_answer
    rows = generate(case.rows, MODEL, endpoint=server.url, checkpoint_path=str(tmp_path), **case.options)
    store(tmp_path, f"checkpoints/{name}")
    store_rows(rows, name)


@pytest.mark.parametrize("name", MANAGED_CASES)
def test_store_requests_to_a_managed_engine(name, engine, home, tmp_path):
    case = MANAGED_CASES[name]
    restore("model_cache", home / "models")
    commit = frozen("models.json")["commits"][case.options["model_name"]]
    rows = generate(case.rows, revision=commit, checkpoint_path=str(tmp_path), **case.options)
    store(tmp_path, f"checkpoints/{name}")
    store_rows(rows, name)


@pytest.mark.parametrize("case", INPUT_CASES)
def test_store_inputs(case, server, tmp_path):
    run_case(case, tmp_path, server)
    store(tmp_path / "checkpoint", f"checkpoints/{case.__name__}")
    store_rows(read_jsonl(tmp_path / "out.jsonl"), case.__name__, tmp_path)


@pytest.mark.parametrize("name", OUTPUTS)
def test_store_a_committed_output(name, server, tmp_path):
    append(OUTPUTS[name].format(tmp_path), server, run_id=RUN_ID)
    # Delta's log notes where the table was made, and nothing reads that.
    for log in tmp_path.glob("out/_delta_log/*.json"):
        log.write_text(log.read_text().replace(str(tmp_path), "/data"))
    store(tmp_path, f"outputs/{name}")


def test_store_a_bigquery_commit(bigquery_emulator, gcs, server):
    project, dataset, table = run_cases.PROJECT, run_cases.DATASET, run_cases.TABLE
    with bigquery.Client(project) as client:
        client.create_dataset(dataset)
        append(f"{project}:{dataset}.{table}", server, run_id=RUN_ID, pipeline_options={"temp_location": gcs})
        [job_id] = [job.job_id for job in client.list_jobs() if job.job_id.startswith("beam_llm_commit_")]
        written = client.get_table(f"{dataset}.{table}")
        schema = [field.to_api_repr() for field in written.schema]
        rows = [dict(row) for row in client.list_rows(written)]
    store_json({"job_id": job_id, "schema": schema, "rows": rows}, "bigquery_commit.json")


@pytest.mark.parametrize("name", UNFINISHED)
def test_store_an_unfinished_run(name, server, home, tmp_path):
    case, server.holds = UNFINISHED[name], True
    run = case.launch(tmp_path, server, wait=False)
    try:
        wait_until(lambda: any(case.checkpoint(tmp_path, home).rglob("*.parquet")))
    finally:
        run.cancel()
    # This fails unless the formula in `run_cases` gives the name that the release gave.
    case.record(tmp_path, home).rename(tmp_path / "record.json")
    store(case.checkpoint(tmp_path, home), f"unfinished/{name}/checkpoint")
    shutil.copy(tmp_path / "record.json", FIXTURES / "unfinished" / name)


def test_store_signatures():
    functions = {name: getattr(beam_llm, name) for name in beam_llm.__all__}
    unsigned = ("BeamLLMError", "ConfigurationError", "EngineError", "JobError", "InferenceRun")
    store_json(
        {name: None if name in unsigned else parameters(each) for name, each in functions.items()},
        "signatures.json",
    )


def test_store_options(server, tmp_path):
    groups = {}
    for section in (ROOT / "docs/options.md").read_text().split("\n## ")[1:]:
        groups[section.partition("\n")[0]] = re.findall(r"^\| `(\w+)`", section, re.MULTILINE)
    run = beam_llm.run_inference(
        [{"prompt": "Q: one"}], MODEL, str(tmp_path / "o.jsonl"), endpoint=server.url
    )
    given = ("input_source", "model_name", "output_table", "endpoint", "checkpoint_path")
    templates = {
        kind: [each["name"] for each in json.loads(command("template", "metadata", kind))["parameters"]]
        for kind in ("batch", "streaming")
    }
    stored = {
        "groups": groups,
        "defaults": {name: value for name, value in run.config.items() if name not in given},
        "template_parameters": templates,
    }
    store_json(stored, "options.json")
