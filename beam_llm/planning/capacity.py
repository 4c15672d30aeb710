"""How much the job's engine holds: asked of a running server, or else estimated."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import EngineOptions
from beam_llm.dataflow.shapes import GPUS
from beam_llm.engine import hardware
from beam_llm.engine.command import serve_command
from beam_llm.engine.hardware import Gpu
from beam_llm.engine.servers import describe_cache, describe_model
from beam_llm.models import ResolvedModel
from beam_llm.planning.result import Cache

_GPU_BLOCK_SIZE = 16
_GIB = 2**30
# Besides weights and cache, each GPU holds activations and CUDA graphs.
_WORKING_BYTES = 1.5 * _GIB
_DEFAULT_GPU = "l4"
_WITHOUT_FP8 = ("t4", "a100", "a100-80gb")
_TOKEN_BYTES_IF_UNKNOWN = 128 * 1024
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class Capacity(NamedTuple):
    cache: Cache
    max_model_len: int | None
    answer_room: int = 1
    """The tokens that a prompt must leave free."""
    can_cache: bool = True
    """False for a model that could reuse no prefix, whatever its settings."""

    def refuses(self, prompt_tokens: int) -> bool:
        return bool(self.max_model_len and prompt_tokens + self.answer_room > self.max_model_len)


def find_capacity(options: EngineOptions, model: ResolvedModel, gpu_type: str | None) -> Capacity:
    """That of one replica. With no `gpu_type`, a managed engine would run on this machine."""
    if options.endpoint:
        url, secret = options.endpoint[0], options.api_key_secret
        cache = (
            _reported_cache(describe_cache(url, secret))
            or _estimate(options, model, _machine(_DEFAULT_GPU)).cache
        )
        return Capacity(cache, describe_model(url, options.model_name, secret).get("max_model_len"))
    visible = (options.env_vars or {}).get("CUDA_VISIBLE_DEVICES")
    return _estimate(options, model, _machine(gpu_type) if gpu_type else hardware.gpus(visible))


def _machine(gpu_type: str) -> list[Gpu]:
    """The GPUs of the largest worker of that type."""
    shape = GPUS[gpu_type]
    gpu = Gpu("0", gpu_type, shape.memory_gb * 10**9 // 2**20, 8.0 if gpu_type in _WITHOUT_FP8 else 8.9)
    return [gpu] * shape.machines[-1].gpus


def _reported_cache(labels: dict[str, str]) -> Cache | None:
    numbers = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    if not (block_size := numbers.get("block_size")):
        return None
    if labels.get("enable_prefix_caching") == "False":
        return Cache(block_size, 0, "the server has prefix caching off")
    blocks = numbers.get("kv_cache_size_tokens", 0) // block_size or numbers.get("num_gpu_blocks")
    return Cache(block_size, blocks, "as the server reports") if blocks else None


def _estimate(options: EngineOptions, model: ResolvedModel, gpus: Sequence[Gpu]) -> Capacity:
    command = serve_command(options, Path("vllm"), Path(), model.config, gpus, {})
    words = itertools.pairwise([*command.arguments, ""])
    flags = {word[2:]: value for word, value in words if word.startswith("--")}
    config = {**model.config, **(model.config.get("text_config") or {})}
    block_size = _count(flags, "block-size") or _GPU_BLOCK_SIZE

    if blocks := _count(flags, "num-gpu-blocks-override"):
        basis = "set by num-gpu-blocks-override"
    else:
        size, where = _cache_bytes(flags, command.environments[0], model, gpus)
        token_bytes = _token_bytes(config, flags)
        blocks = int(size / token_bytes / block_size)
        basis = f"assuming {size / _GIB:.1f} GiB {where}, at {token_bytes / 1024:g} KiB a token"

    if flags["max-model-len"] in ("auto", "-1"):
        context = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
        # The engine shortens the context to what its cache holds.
        max_model_len = min(context, blocks * block_size) if context and blocks else context
    else:
        max_model_len = _count(flags, "max-model-len")
    if "no-enable-prefix-caching" in flags:
        blocks, basis = 0, "prefix caching is off"
    return Capacity(Cache(block_size, blocks, basis), max_model_len)


def _cache_bytes(
    flags: Mapping[str, str], environment: Mapping[str, str], model: ResolvedModel, gpus: Sequence[Gpu]
) -> tuple[float, str]:
    if not gpus:
        return (_count(environment, "VLLM_CPU_KVCACHE_SPACE") or 1) * _GIB, "on this machine's CPU"
    count = (_count(flags, "tensor-parallel-size") or 1) * (_count(flags, "pipeline-parallel-size") or 1)
    if each := _count(flags, "kv-cache-memory-bytes"):
        return each * count, "from kv-cache-memory-bytes"
    gpu = gpus[0] if gpus[0].memory_mib else _machine(_DEFAULT_GPU)[0]
    halved = flags.get("quantization") == "fp8" and "quantization_config" not in model.config
    free = count * (gpu.memory_mib * 2**20 * float(flags["gpu-memory-utilization"]) - _WORKING_BYTES)
    free -= model.size_bytes / (2 if halved else 1)
    if free <= 0:
        return count * _GIB, f"on a larger GPU, since the weights do not fit {count} x {gpu.name}"
    return free, f"free on {count} x {gpu.name}"


def _token_bytes(config: Mapping[str, Any], flags: Mapping[str, str]) -> int:
    """A token's keys and values in every layer."""
    layers = config.get("num_hidden_layers") or config.get("n_layer")
    heads = config.get("num_attention_heads") or config.get("n_head")
    hidden = config.get("hidden_size") or config.get("n_embd")
    if not (layers and heads and hidden):
        return _TOKEN_BYTES_IF_UNKNOWN
    if rank := config.get("kv_lora_rank"):  # Latent attention keeps one compressed vector.
        numbers = rank + config.get("qk_rope_head_dim", 0)
    else:
        numbers = (
            2 * (config.get("num_key_value_heads") or heads) * (config.get("head_dim") or hidden // heads)
        )
    width = 4 if flags.get("dtype") in ("float32", "float") else 2
    return int(layers * numbers * (1 if flags.get("kv-cache-dtype", "").startswith("fp8") else width))


def _count(settings: Mapping[str, str], name: str) -> int | None:
    """A setting in vLLM's spelling, where 4k is 4,000 and 4K is 4,096."""
    if name not in settings:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", settings[name])
    if not match or (count := int(float(match[1]) * _SUFFIXES[match[2]])) < 1:
        raise ConfigurationError(f"{name} is not a number above 0. Correct it, or leave it out.")
    return count
