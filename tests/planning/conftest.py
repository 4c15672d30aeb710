import functools

import pytest

import beam_llm
from tests.planning.support import CONTEXT_FIRST, cache_of, word_model
from tests.support.hub import Hub


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Every test has one, so that no name is looked up on the real Hub. Nor does any see a GPU."""
    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Hub() as hub:
        hub.use(monkeypatch, tmp_path)
        yield hub


@pytest.fixture
def model(tmp_path):
    return str(word_model(tmp_path / "model"))


@pytest.fixture
def plan(model):
    return functools.partial(
        beam_llm.plan, model_name=model, prompt_template=CONTEXT_FIRST, max_new_tokens=8, **cache_of(1000)
    )
