"""Small model folders, and short ways to resolve and fetch them."""

import json
import random

from beam_llm.core.options import ModelOptions
from beam_llm.models import fetch_model, resolve_model

REPO = "acme/tiny"
WEIGHTS = "model.safetensors"
WEIGHT_BYTES = 300_000
# The files that Sentence Transformers adds to a model. It leaves the last module's folder empty.
MODULES = {
    "modules.json": [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in {
            "": "Transformer",
            "1_Pooling": "Pooling",
            "./2_Dense/": "Dense",
            "3_Normalize": "Normalize",
        }.items()
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "2_Dense/config.json": {"out_features": 4},
    "2_Dense/model.safetensors": b"dense",
}


def write_model(folder, changes=None, *, seed=0):
    """A model's folder. `changes` adds or replaces files, and None removes one."""
    files = {
        "config.json": {"model_type": "llama"},
        "tokenizer.json": {"model": {"vocab": {"a": 0}}},
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
        WEIGHTS: random.Random(seed).randbytes(WEIGHT_BYTES),
    } | (changes or {})
    for name, value in files.items():
        if value is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())
    return folder


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def options(name=REPO, **more):
    return ModelOptions.parse(model_name=name, **more)


def resolve(name=REPO, **more):
    return resolve_model(options(name, **more))


def fetch(name=REPO, **more):
    return fetch_model(resolve(name, **more), options(name, **more))
