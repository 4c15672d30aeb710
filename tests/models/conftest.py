import time
from types import SimpleNamespace

import pytest
from huggingface_hub import file_download

from beam_llm.models import gcs, transfer
from beam_llm.models import hub as hub_store
from tests.models.folders import REPO, write_model
from tests.support.hub import Hub


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache. Chunks are small enough for small files to have several, and retries do not wait."""
    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(gcs, "CHUNK_BYTES", 256 << 10)
    monkeypatch.setattr(hub_store.constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(**vars(time) | {"sleep": lambda secs: None}))
    monkeypatch.setattr(transfer, "RETRY_PAUSES_SECS", (0, 0))
    return tmp_path / "home" / "models" / "v1"


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "original")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, folder):
    """Every test has one, so that no name can be looked up on the real Hub."""
    with Hub() as hub:
        hub.add(REPO, folder)
        hub.use(monkeypatch, tmp_path)
        yield hub
