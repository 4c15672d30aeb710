"""LoRA folders as PEFT saves them."""

import json

import numpy as np
from safetensors.numpy import save_file

WEIGHTS = "adapter_model.safetensors"


def write_adapter(folder, layers=None, *, width=8, seed=0, **config):
    """`layers` maps a module's name to its two matrices. By default there is one, with random weights."""
    random = np.random.default_rng(seed)
    layers = layers or {
        "model.layers.0.self_attn.q_proj": (random.random((2, width)), random.random((width, 2)))
    }
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": np.float32(matrix)
        for name, pair in layers.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    rank, targets = min(next(iter(tensors.values())).shape), [name.rpartition(".")[2] for name in layers]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, **config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS)
    return folder
