"""The search example on real vLLM, and its cross-encoder as a classifier. One engine runs at a time."""

import json
import math
import runpy
from pathlib import Path

import pytest

from beam_llm import ConfigurationError, JobError
from benchmarks.servers import serve
from tests.real.conftest import vllm as vllm
from tests.real.support import EMBEDDER, RERANKER, on_loopback_hub
from tests.support.jobs import read_jsonl, run_job

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/search.py"))


def test_a_cross_encoder_ranks_the_relevant_passage_first_and_also_classifies(vllm, tmp_path):
    texts = ["Berlin has 3.7 million people.", "Descale the kettle."]
    managed = {"vllm_executable": vllm, "env_vars": {"VLLM_SERVER_DEV_MODE": "1"}}
    with on_loopback_hub(tmp_path, EMBEDDER, RERANKER):
        candidates = EXAMPLE["retrieve"](tmp_path, vllm_executable=vllm)
        with serve(RERANKER, task="score", vllm_executable=vllm) as server:
            best = EXAMPLE["rerank"](candidates, tmp_path, **managed)
            table = [{"prompt": text} for text in texts]
            run_job(table, tmp_path / "labels.jsonl", RERANKER, task="classify", **managed)
            direct = server._ask("/classify", {"model": RERANKER, "input": texts, "use_activation": False})
            with pytest.raises((ConfigurationError, JobError), match="a model for another task"):
                run_job(table, tmp_path / "no.jsonl", RERANKER, task="embed", endpoint=server.url)

    assert len(candidates) == len(best) * EXAMPLE["CANDIDATES"]
    assert "holds 1.7 litres" in best["How much water does the kettle hold?"]
    rows = {row["prompt"]: row for row in read_jsonl(tmp_path / "labels.jsonl")}
    for text, item in zip(texts, json.loads(direct)["data"], strict=True):
        probability = pytest.approx(1 / (1 + math.exp(-item["probs"][0])), rel=0.1)
        assert rows[text]["model_output"] == "LABEL_0"
        assert rows[text]["model_output_probabilities"] == [{"choice": "LABEL_0", "probability": probability}]
