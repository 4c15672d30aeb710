import pytest

from tests.release.server import Server
from tests.release.support import Engine


@pytest.fixture(scope="module", autouse=True)
def isolated(tmp_path_factory):
    """Keeps a module's shared runs out of the user's home. A GPU would change what a checkpoint holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BEAM_LLM_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Takes the place of the suite's own fixture of this name, which reaches into the package."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BEAM_LLM_HOME", str(folder))
    return folder


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def engine(tmp_path_factory, monkeypatch):
    return Engine(tmp_path_factory.mktemp("engine"), monkeypatch)
