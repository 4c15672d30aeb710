"""LoRA adapters. They are pinned and fetched as models are, and checked against what vLLM can apply."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import ModelOptions
from beam_llm.models.base import OnProgress, ResolvedModel
from beam_llm.models.cache import fetch_model
from beam_llm.models.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from beam_llm.models.resolve import resolve_model

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM takes for `--max-lora-rank`."""
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", re.ASCII)
_UNSUPPORTED = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "modules_to_save")
# These layers take the model's hidden state as their input.
_INPUT_PROJECTION = re.compile(r"\.(q|k|v|qkv|gate|up|gate_up)_proj\.lora_A\.weight$")
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Adapter:
    name: str
    """What rows call it."""
    served_name: str
    """What requests call it."""
    identity: str
    """Changes when its weights do."""
    files: ResolvedModel | None = None
    """None if someone else's server has loaded it."""


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f'adapter "{name}": {str(error).removeprefix("model_name: ")}') from None


def resolve_adapter(location: str, options: ModelOptions) -> ResolvedModel:
    """As `resolve_model`. `options` are the base model's, and a Hub id may end in `@revision`."""
    own: dict[str, Any] = {"model_name": location}
    if (match := _ON_THE_HUB.fullmatch(location)) and not os.path.exists(location):
        own = {"model_name": match[1], "revision": match[2]}
        own |= {"hf_token_secret": options.hf_token_secret, "model_cache_dir": options.model_cache_dir}
    adapter = resolve_model(ModelOptions.parse(**own))
    if not adapter.is_adapter:
        raise ConfigurationError(
            f'"{location}" holds a whole model. Name a folder that has {ADAPTER_CONFIG} and no other weights '
            "than the adapter's."
        )
    if problem := _config_problem(adapter.config):
        raise ConfigurationError(f'the {ADAPTER_CONFIG} of "{location}" {problem}')
    return adapter


def rank_of(config: dict[str, Any]) -> int:
    """The highest of its layers' ranks."""
    return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))


def fetch_adapter(
    adapter: ResolvedModel, base: ResolvedModel, options: ModelOptions, on_progress: OnProgress
) -> Path:
    """As `fetch_model`. Refuses an adapter of a narrower model, which vLLM would pad with zeros and use."""
    folder = fetch_model(adapter, options, on_progress=on_progress)
    width = (base.config.get("text_config") or base.config).get("hidden_size")
    widths = _input_widths(folder / ADAPTER_WEIGHTS[0])
    if width and widths and width not in widths:
        trained_on = adapter.config.get("base_model_name_or_path") or "the model that it was trained on"
        raise ConfigurationError(
            f"it is for a model whose hidden size is {max(widths)}, and that of {base.name} is {width}. "
            f"Give {trained_on} as model_name."
        )
    return folder


def _config_problem(config: dict[str, Any]) -> str | None:
    merge = "Merge the adapter into its base model, and give that as model_name."
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        return f"has the peft_type {kind}, and vLLM applies only LoRA. {merge}"
    features = [name for name in _UNSUPPORTED if config.get(name)]
    if features := features + ["bias"] * (config.get("bias", "none") != "none"):
        return f"sets {' and '.join(features)}, which vLLM cannot apply. {merge}"
    pattern = config.get("rank_pattern") or {}
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else [None])]
    if not (
        {"lora_alpha", "target_modules"} <= config.keys() and all(type(r) is int and r > 0 for r in ranks)
    ):
        return "needs r, lora_alpha and target_modules, with ranks above 0. Save the adapter with PEFT."
    if rank_of(config) > RANKS[-1]:
        return f"has the rank {rank_of(config)}, and vLLM takes at most {RANKS[-1]}. {merge}"
    return None


def _input_widths(path: Path) -> set[int]:
    """From the header of a safetensors file, if there is one: a length of 8 bytes, and then JSON."""
    if not path.exists():
        return set()
    try:
        with path.open("rb") as stream:
            tensors = json.loads(
                stream.read(min(int.from_bytes(stream.read(8), "little"), _MAX_HEADER_BYTES))
            )
        return {tensors[name]["shape"][1] for name in filter(_INPUT_PROJECTION.search, tensors)}
    except (ValueError, LookupError, TypeError):
        raise ConfigurationError(f"{path} is not a safetensors file. Save the adapter again.") from None
