"""Tiny model folders, for the stand-in server to be started on."""

import json
import os

PLAIN, THINKER = "acme/plain", "acme/thinker"
WEIGHTS = "model.safetensors"
_TURNS = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
_TEMPLATES = {
    PLAIN: _TURNS + "{% if add_generation_prompt %}assistant {% endif %}",
    # As Qwen3 does, it thinks unless the prompt ends with empty thinking.
    THINKER: _TURNS + "{% if add_generation_prompt %}assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    "{% endif %}",
}
_CHANGED_AT_NS = 1_700_000_000 * 10**9


def write_model(folder, name=PLAIN):
    """Every word is one token. The files' times are fixed, since a local model's identity covers them."""
    files = {
        "config.json": {
            "model_type": "qwen3" if name == THINKER else "llama",
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "hidden_size": 256,
            "max_position_embeddings": 2048,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": {"<unk>": 0, "Q:": 1}, "unk_token": "<unk>"},
        },
        "tokenizer_config.json": {"chat_template": _TEMPLATES[name]},
        WEIGHTS: f"the weights of {name} " * 20,  # Too large to be read as a Git LFS pointer.
    }
    folder.mkdir(parents=True)
    for file, value in files.items():
        (folder / file).write_text(json.dumps(value))
        os.utime(folder / file, ns=(_CHANGED_AT_NS, _CHANGED_AT_NS))
    return folder
