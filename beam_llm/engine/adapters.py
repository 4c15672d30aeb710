"""Gives an engine its LoRA adapters: pinned at launch, and loaded by vLLM as it starts."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import ModelOptions
from beam_llm.engine.command import user_flags
from beam_llm.engine.spec import EngineSpec
from beam_llm.models.adapters import RANKS, Adapter, fetch_adapter, naming_adapter, rank_of, resolve_adapter
from beam_llm.models.base import OnProgress, digest

# Each takes GPU memory from the cache. Rows come sorted by adapter, so few are in use at one time.
_ADAPTERS_IN_A_STEP = 4


def pin_adapters(spec: EngineSpec, locations: Mapping[str, str]) -> tuple[Adapter, ...]:
    """With `endpoint`, a location is the name under which the servers have loaded the adapter."""
    if "lora-modules" in user_flags(spec.options):
        raise ConfigurationError(
            "adapters and lora-modules in vllm_server_kwargs both name adapters. Give one."
        )
    adapters = []
    for name, location in sorted(locations.items()):
        with naming_adapter(name):
            adapters.append((_from_files if spec.model else _from_endpoint)(spec, name, location))
    return tuple(adapters)


def _from_files(spec: EngineSpec, name: str, location: str) -> Adapter:
    assert spec.model
    files = resolve_adapter(location, spec.options.group(ModelOptions))
    if files.chat_template not in (None, spec.model.chat_template) and not spec.chat_template:
        progress.warn(
            f'The adapter "{name}" was saved with another chat template than the model\'s, and vLLM uses the '
            "model's. To use the adapter's for the whole job, give it as chat_template_file."
        )
    # vLLM keys its prefix cache by an adapter's name and path, so other weights need another name.
    return Adapter(name, f"{name}@{digest(files.identity)}", files.identity, files)


def _from_endpoint(spec: EngineSpec, name: str, served_name: str) -> Adapter:
    options = spec.options.model_copy(update={"model_name": served_name})
    served = dataclasses.replace(spec, options=options).with_served_model()
    return Adapter(name, served_name, f"{served.model_identity}#{served_name}")


def adapter_flags(spec: EngineSpec, on_progress: OnProgress) -> dict[str, Any]:
    """Downloads a managed engine's adapters, and gives the flags that load them."""
    modules, rank = [], 0
    for adapter in spec.adapters:
        assert spec.model and adapter.files
        with naming_adapter(adapter.name):
            folder = fetch_adapter(adapter.files, spec.model, spec.options.group(ModelOptions), on_progress)
        # As JSON, since vLLM's NAME=PATH form cannot hold a comma.
        modules.append(json.dumps({"name": adapter.served_name, "path": str(folder)}))
        rank = max(rank, rank_of(adapter.files.config))
    if not modules:
        return {}
    return {
        "enable-lora": None,
        "max-loras": min(len(modules), _ADAPTERS_IN_A_STEP),
        "max-lora-rank": next(allowed for allowed in RANKS if allowed >= rank),
        "lora-modules": modules,
    }
