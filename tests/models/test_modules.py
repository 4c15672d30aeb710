"""Release 0.1 cached and staged Sentence Transformers models without the folders of their modules."""

import dataclasses

import pytest
from huggingface_hub import constants, snapshot_download

import beam_llm
from beam_llm.models import fetch_model
from tests.job.test_pooling import EMBEDDER
from tests.models.folders import REPO, contents, fetch, options, resolve, write_model


@pytest.fixture
def commit(hub, tmp_path):
    """The model is in the cache as that release left it. It has another folder, which that release kept."""
    commit = hub.add(
        REPO, write_model(tmp_path / "new", EMBEDDER | {"additional_chat_templates/a.jinja": b"a"})
    )
    model = resolve()
    files = tuple(file for file in model.files if not file.name.startswith("1_Pooling"))
    fetch_model(dataclasses.replace(model, files=files), options())
    return commit


def test_the_folder_is_fetched_even_for_a_commit_that_is_cached(commit, tmp_path):
    assert contents(fetch(revision=commit)) == contents(tmp_path / "new")


def test_offline_it_is_refused_unless_the_standard_cache_has_the_folder(commit, hub, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(beam_llm.ConfigurationError, match="lacks the folder 1_Pooling/"):
            beam_llm.plan([{"prompt": "a"}], REPO, task="embed")

    snapshot_download(REPO, endpoint=hub.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (fetch() / "1_Pooling/config.json").exists()
