from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download

from tests.support.engines import is_running
from tests.support.hub import Hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CAPITAL = "The capital of France is"


@contextmanager
def on_loopback_hub(home, *models):
    """Serves models that `make` has downloaded."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        for name in models:
            hub.add(name, Path(hf_hub_download(name, "model.safetensors", local_files_only=True)).parent)
        hub.use(patch, home)
        yield


def engine_processes(owner):
    """The `vllm serve` process under `owner`, then all that it has started. Empty until there are some."""
    for process in psutil.Process(owner).children(recursive=True):
        if is_running(process.pid) and "serve" in process.cmdline():
            return [process, *process.children(recursive=True)]
    return []
