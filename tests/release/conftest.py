import pytest

from tests.release.server import Server
from tests.release.support import Engine


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Takes the place of the suite's own fixture of this name, which reaches into the package."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BEAM_LLM_HOME", str(folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # A stored refusal holds only for the same GPUs.
    return folder


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    return Engine(tmp_path_factory.mktemp("engine"), monkeypatch)
