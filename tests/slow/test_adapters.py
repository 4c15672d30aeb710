"""Adapters on real vLLM. Each is built to make a model with random weights repeat one word."""

import itertools
import json

import numpy as np
from safetensors.numpy import load_file

from benchmarks.small_model import ENGINE_OPTIONS, HIDDEN, LAYERS, MLP, write_small_model
from tests.real.conftest import smol_folder, vllm  # noqa: F401
from tests.support.adapters import write_adapter
from tests.support.jobs import read_jsonl, run_job


def adapter_that_says(word, rank, model, folder):
    """Two of the last layer's units become the square of one input, which scales the word's embedding."""
    token = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"][word]
    read, widen, gather, write = map(np.zeros, [(rank, HIDDEN), (MLP, rank), (rank, MLP), (HIDDEN, rank)])
    read[:2, 0], widen[[0, 1], [0, 1]], gather[0, :2] = (1, -1), 1000, 1
    write[:, 0] = 100 * load_file(model / "model.safetensors")["model.embed_tokens.weight"][token]
    layers = {"gate_proj": (read, widen), "up_proj": (read, widen), "down_proj": (gather, write)}
    return write_adapter(folder, {f"model.layers.{LAYERS - 1}.mlp.{name}": layers[name] for name in layers})


def test_two_adapters_give_different_answers_each_its_own(vllm, smol_folder, tmp_path):  # noqa: F811
    model = write_small_model(tmp_path / "model", smol_folder)
    # The second rank is over vLLM's default limit, and its NAME=PATH form cannot hold these paths.
    ranks = {"red": 8, "blue": 24}
    adapters = {
        word: adapter_that_says(word, rank, model, tmp_path / f"{word},v=1") for word, rank in ranks.items()
    }
    grid = itertools.product(range(3), ["red", "blue", None, "green"])
    rows = [{"prompt": f"{'All rows share this. ' * 40}Row {n}", "by": name} for n, name in grid]
    options = {"adapters": adapters, "adapter_column": "by", "max_new_tokens": 3, "max_in_flight": 1}
    run_job(rows, tmp_path / "out.jsonl", model, **options, **ENGINE_OPTIONS, vllm_executable=vllm)

    answered = read_jsonl(tmp_path / "out.jsonl")

    def column(name, suffix=""):
        return [row[f"model_output{suffix}"] for row in answered if row["by"] == name]

    assert (column("red"), column("blue")) == (["redredred"] * 3, ["blueblueblue"] * 3)
    assert all(text and "red" not in text and "blue" not in text for text in column(None))
    assert [error.partition(":")[0] for error in column("green", "_error")] == ["invalid_input"] * 3
    for name in ("red", "blue", None):
        assert sorted(map(bool, column(name, "_cached_tokens"))) == [False, True, True], "one prefix each"
