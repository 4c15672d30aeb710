"""A model that the release downloaded is served from where it lies, and keeps its identity."""

import json
from pathlib import Path

import beam_llm
from tests.release.models import PLAIN, WEIGHTS, write_model
from tests.release.support import (
    IN_PROCESS,
    column,
    command,
    frozen,
    generate,
    read_jsonl,
    restore,
    write_prompts,
)
from tests.support.hub import Hub


def serves_from(engine, folder):
    [arguments] = engine.starts
    return any(Path(word).is_relative_to(folder) and Path(word, WEIGHTS).exists() for word in arguments)


def test_cached_weights_are_not_downloaded_again(engine, tmp_path, monkeypatch):
    cache = restore("model_cache", tmp_path / "cache")
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path)
        hub.add(PLAIN, write_model(tmp_path / "upstream"))

        rows = generate(["Q: one"], PLAIN, model_cache_dir=str(cache))

    assert column(rows, "model_output") == ["live Q: one"]
    assert hub.sent[WEIGHTS] == 0
    assert serves_from(engine, cache)


def test_offline_a_name_means_the_commit_that_the_release_fetched(engine, home, tmp_path, monkeypatch):
    cache = restore("model_cache", home / "models")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    source = write_prompts(tmp_path / "in.jsonl", "Q: one")
    output, report = tmp_path / "out.jsonl", tmp_path / "report.json"

    command("run", "--input", source, "--model", PLAIN, "--output", output, "--report", report)

    commit = frozen("models.json")["commits"][PLAIN]
    assert json.loads(report.read_text())["model_identity"] == f"hf:{PLAIN}@{commit}"
    assert column(read_jsonl(output), "model_output") == ["live Q: one"]
    assert serves_from(engine, cache)


def test_a_local_model_keeps_the_identity_that_its_fingerprints_cover(engine, tmp_path):
    model = write_model(tmp_path / "model")

    run = beam_llm.run_inference(
        [{"prompt": "Q: one"}], str(model), str(tmp_path / "out.jsonl"), **IN_PROCESS
    )

    assert run.get_result()["model_identity"] == f"local:{model}@{frozen('models.json')['local_digest']}"
    assert serves_from(engine, model)
