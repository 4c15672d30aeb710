"""Batch files on real vLLM, and the same chat lines through `vllm run-batch`."""

import base64
import os
import subprocess

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from benchmarks.servers import engine_settings
from tests.real.conftest import smol_folder, vllm  # noqa: F401
from tests.real.support import CAPITAL, EMBEDDER, on_loopback_hub
from tests.support.batch_files import BATCH, line, read_results, text_of
from tests.support.jobs import run_job, write_jsonl

# These differ between any two runs. The order of sending decides which tokens are cached.
UNSTABLE = ("id", "request_id", "created", "cached_tokens", "created_cache_tokens", "system_fingerprint")


def stable(value):
    if isinstance(value, dict):
        return {name: "..." if name in UNSTABLE else stable(each) for name, each in value.items()}
    return list(map(stable, value)) if isinstance(value, list) else value


def test_each_custom_id_gets_the_same_text_and_fields(vllm, smol_folder, tmp_path):  # noqa: F811
    model = str(smol_folder)
    turns = [
        ("system", "Be brief."),
        ("user", "My name is Ada."),
        ("assistant", "Hi."),
        ("user", "Who am I?"),
    ]
    lines = [
        line("capital", "What is the capital of France?", max_tokens=16),
        line("same", "What is the capital of France?", max_tokens=16),
        line("turns", "", messages=[{"role": r, "content": c} for r, c in turns], max_completion_tokens=12),
        line("parts", [{"type": "text", "text": "Traduis « déjà vu » 🙂"}], max_tokens=6),
        line("no limit", "Count to ten.", stop=[",", "\n"]),
        line("sampled", "Name a colour.", temperature=0.8, seed=3, n=2, max_tokens=6),
        line("too long", "word " * 600, max_tokens=4),
    ]
    source = write_jsonl(
        tmp_path / "in.jsonl", [each | {"body": each["body"] | {"model": model}} for each in lines]
    )
    options = {"vllm_executable": vllm, "max_model_len": 256, "dtype": "float32"}
    options["env_vars"] = {"VLLM_CPU_KVCACHE_SPACE": "1"}
    flags = (
        "--max-model-len 256 --dtype float32 --enforce-eager --block-size 32 --enable-prompt-tokens-details"
    )
    command = [
        vllm,
        "run-batch",
        "-i",
        source,
        "-o",
        tmp_path / "theirs.jsonl",
        "--model",
        model,
        *flags.split(),
    ]
    subprocess.run(command, env=os.environ | engine_settings(model, **options)[1], check=True)
    # This line would end `run-batch` with no output.
    write_jsonl(source, [*lines, line("plain", CAPITAL, "completions", max_tokens=4)])
    run_job(source, tmp_path / "ours.jsonl", model, **BATCH, **options)

    theirs, ours = (read_results(tmp_path / f"{name}.jsonl") for name in ("theirs", "ours"))
    assert "Paris" in Completion.model_validate(ours.pop("plain")["response"]["body"]).choices[0].text
    their_error, our_error = theirs.pop("too long"), ours.pop("too long")
    assert stable(ours) == stable(theirs)
    assert "Paris" in text_of(ours["capital"]) and len(ours) == 6
    assert all(ChatCompletion.model_validate(each["response"]["body"]) for each in ours.values())
    assert our_error["response"]["status_code"] == their_error["response"]["status_code"] == 400
    assert our_error["error"]["message"] == their_error["error"]["error"]["message"]


def test_embedding_lines_keep_their_lists_and_their_encoding(vllm, tmp_path):  # noqa: F811
    texts = ["The weather is lovely today.", "It's so sunny outside!"]
    lines = [
        line("list", texts, "embeddings"),
        line("base64", texts[0], "embeddings", encoding_format="base64"),
    ]
    source = write_jsonl(tmp_path / "in.jsonl", [*lines, line("long", "word " * 300, "embeddings")])
    with on_loopback_hub(tmp_path, EMBEDDER):
        run_job(source, tmp_path / "out.jsonl", EMBEDDER, **BATCH, vllm_executable=vllm)

    bodies = {name: each["response"]["body"] for name, each in read_results(tmp_path / "out.jsonl").items()}
    first, second = (each.embedding for each in CreateEmbeddingResponse.model_validate(bodies["list"]).data)
    alone = np.frombuffer(base64.b64decode(bodies["base64"]["data"][0]["embedding"]), "<f4")
    # The second figure is what Sentence Transformers gives.
    assert [alone @ first, alone @ second] == pytest.approx([1, 0.666], abs=0.01)
    assert bodies["long"]["error"]["code"] == "prompt_too_long"
