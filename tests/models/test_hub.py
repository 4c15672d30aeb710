import dataclasses
import logging
import pickle
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.models import fetch_model
from tests.models.folders import (
    MODULES,
    REPO,
    WEIGHT_BYTES,
    WEIGHTS,
    contents,
    fetch,
    options,
    resolve,
    write_model,
)


@pytest.fixture(params=["offline", "unreachable"])
def disconnect(request, hub, monkeypatch):
    def go():
        hub.close()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")

    return go


def test_resolving_pins_a_commit_and_reads_no_weights(hub, folder, tmp_path):
    commit = hub.add(REPO, folder)
    model = resolve()
    assert (model.identity, model.is_local, model.has_chat_template) == (f"hf:{REPO}@{commit}", False, True)
    assert hub.sent[WEIGHTS] == 0

    newer = hub.add(REPO, write_model(tmp_path / "newer", seed=1))
    assert contents(fetch_model(pickle.loads(pickle.dumps(model)), options())) == contents(folder)
    assert resolve().identity == f"hf:{REPO}@{newer}"
    assert resolve(revision=commit) == model


def test_a_revision_picks_its_files(hub, tmp_path):
    other = write_model(tmp_path / "other", seed=1)
    hub.add(REPO, other, revision="refs/pr/1")
    assert contents(fetch(revision="refs/pr/1")) == contents(other)


def test_unknown_models_and_revisions_are_refused():
    with pytest.raises(ConfigurationError, match=r'"acme/tyni" is not a folder here.*no such model'):
        resolve("acme/tyni")
    with pytest.raises(ConfigurationError, match='no branch, tag or commit "v9"'):
        resolve(revision="v9")


def test_a_gated_model_takes_the_token_from_where_it_is_downloaded(hub, folder, monkeypatch):
    hub.add(REPO, folder, token="hf_secret")
    with pytest.raises(ConfigurationError, match=r"is gated.*HF_TOKEN"):
        resolve()
    with monkeypatch.context() as launcher:
        launcher.setenv("HF_TOKEN", "hf_secret")
        model = resolve()
    assert b"hf_secret" not in pickle.dumps(model)
    with pytest.raises(ConfigurationError, match="is gated"):
        fetch_model(model, options())
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert contents(fetch_model(model, options())) == contents(folder)


def test_a_fetched_model_needs_no_network(folder, disconnect, hub, tmp_path):
    model, path = resolve(), fetch()
    hub.add(REPO, write_model(tmp_path / "newer", seed=1))
    assert resolve() != model
    disconnect()
    assert resolve() == resolve(revision=model.source.commit) == model
    assert fetch() == path
    assert contents(path) == contents(folder)


def test_a_commit_that_was_cached_without_its_modules_gets_them(hub, tmp_path):
    commit = hub.add(REPO, folder := write_model(tmp_path / "embedder", MODULES))
    model = resolve()
    fetch_model(dataclasses.replace(model, files=[f for f in model.files if "/" not in f.name]), options())
    assert contents(fetch(revision=commit)) == contents(folder)


def test_the_standard_cache_needs_no_network(hub, folder, disconnect):
    model = resolve()
    snapshot_download(REPO, endpoint=hub.url)
    disconnect()
    assert resolve() == model
    assert contents(fetch()) == contents(folder)


def test_a_standard_cache_without_weights_is_not_a_model(hub, disconnect):
    hf_hub_download(REPO, "config.json", endpoint=hub.url)
    disconnect()
    with pytest.raises((ConfigurationError, EngineError), match="not cached in full"):
        resolve()


def test_the_standard_cache_saves_the_download_and_may_then_be_deleted(hub, folder):
    snapshot_download(REPO, endpoint=hub.url)
    hub.sent.clear()
    path = fetch()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert not hub.sent
    assert contents(path) == contents(folder)


def test_a_corrupt_file_in_the_standard_cache_is_not_used(hub, folder):
    with open(hf_hub_download(REPO, WEIGHTS, endpoint=hub.url), "wb") as stream:
        stream.write(bytes(WEIGHT_BYTES))
    assert contents(fetch()) == contents(folder)


def test_a_mirror_that_ignores_ranges_still_serves(hub, folder):
    hub.honours_ranges = False
    hub.faults[WEIGHTS] = ["drop"]
    assert contents(fetch()) == contents(folder)


@pytest.mark.parametrize(
    "name", ["../out.safetensors", "a/../../out.safetensors", "{tmp}/out.safetensors", ""]
)
def test_a_listed_name_cannot_lead_outside_the_cache(hub, tmp_path, name):
    name = name.format(tmp=tmp_path)
    folder = write_model(tmp_path / "m", {"model.safetensors.index.json": {"weight_map": {"x": name}}})
    commit = hub.add(REPO, folder)
    files = hub.repos[REPO].commits[commit]
    path, entry = files[WEIGHTS]
    files[name] = path, entry | {"path": name}
    with pytest.raises(ConfigurationError, match="lacks weights"):
        fetch()
    assert not list(tmp_path.rglob("out.safetensors"))


def test_signed_links_stay_out_of_the_log(hub, caplog):
    hub.faults[WEIGHTS] = ["drop", 503]
    with caplog.at_level(logging.INFO):
        fetch()
    assert "/cdn/" in caplog.text
    assert "Signature" not in caplog.text


def test_a_transient_fault_at_launch_is_retried(hub):
    hub.faults["api"] = [503, 503]
    assert resolve().config == {"model_type": "llama"}
    assert not hub.faults["api"]
