"""Installs llama.cpp from conda-forge, and converts SmolLM2 for it: `python -m tests.slow.llama`.

Tests reach loopback only, so `make test-slow` runs this first. It needs micromamba, and about 1.5 GB.
"""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import snapshot_download

from beam_llm.core.paths import cache_home

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = cache_home() / "llama"
SERVER = FOLDER / "bin" / "llama-server"
WEIGHTS = FOLDER / "smol.gguf"


def convert(source, target):
    """The conda package has no converter. This one knows Llama's architecture with bfloat16 weights."""
    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = gguf.BpeVocab(source)
    tokens = [token for token, _, _ in vocabulary.all_tokens()]
    special = {token["id"] for token in json.loads((source / "tokenizer.json").read_text())["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL
            for index in range(len(tokens))
        ]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.deserialize((source / "model.safetensors").read_bytes()):
        raw = np.frombuffer(tensor["data"], np.uint8)
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where transformers rotates its two halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype("f2" if values.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if not SERVER.exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", FOLDER, *channel, "llama.cpp=*=cpu*"], check=True
        )
    if not WEIGHTS.exists():
        partial = WEIGHTS.with_suffix(".partial")
        convert(
            Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])), partial
        )
        partial.rename(WEIGHTS)
