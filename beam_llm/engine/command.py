"""Turns options, a model and a machine into `vllm serve` commands."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import EngineOptions
from beam_llm.engine.diagnose import SHARED_MEMORY_CURE
from beam_llm.engine.hardware import Gpu, cpu_has_bfloat16, free_shared_memory

_OPTION_FLAGS = (
    "max_model_len",
    "dtype",
    "kv_cache_dtype",
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "tensor_parallel_size",
    "trust_remote_code",
)
_RESERVED_FLAGS = frozenset({"host", "port", "uds", "api-key", "model", "served-model-name", "hf-token"})
# The largest of the queues between vLLM's processes, which it refuses to make without this much free.
_SHARED_MEMORY_MIB = 240
# An API server is one Python process, which tokenizes and handles every token of its requests.
_SEQS_PER_API_SERVER = 256
_CPUS_PER_API_SERVER = 4
_CPU_MAX_NUM_SEQS = 128  # vLLM's default.


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    """Without the port, which the supervisor picks for each start."""
    environments: list[dict[str, str]]
    """What each replica adds to the environment."""
    max_in_flight: int
    notes: tuple[str, ...]
    """Choices that can change answers, for the job's summary."""


def user_flags(options: EngineOptions) -> dict[str, Any]:
    """`vllm_server_kwargs` in one spelling. Refuses those that would take the server out of our hands."""
    flags = {k.lstrip("-").replace("_", "-"): v for k, v in (options.vllm_server_kwargs or {}).items()}
    if reserved := sorted(_RESERVED_FLAGS.intersection(flags)):
        raise ConfigurationError(
            f"vllm_server_kwargs cannot set {', '.join(reserved)} on a managed engine. "
            "Leave it out, or run the server yourself and pass endpoint."
        )
    for name in options.given(*_OPTION_FLAGS, "quantization", "reasoning_parser"):
        if name.replace("_", "-") in flags:
            raise ConfigurationError(f"{name} is also in vllm_server_kwargs. Give it once.")
    return flags


def template_flag(flags: Mapping[str, Any]) -> str:
    """The chat template among `user_flags`, which vLLM takes as a file or as text. Empty if none is."""
    given = str(flags.get("chat-template") or "")
    return Path(given).read_text() if os.path.isfile(given) else given


def check_machine(options: EngineOptions, gpus: Sequence[Gpu], is_cpu_build: bool) -> None:
    """Refuses, before the download, a machine on which vLLM cannot start."""
    flags = {"tensor-parallel-size": options.tensor_parallel_size, **user_flags(options)}
    _split_devices(gpus, flags)
    has_workers = is_cpu_build or _parallel_size(flags, "tensor", "pipeline") > 1
    if has_workers and (free := free_shared_memory() / 2**20) < _SHARED_MEMORY_MIB:
        raise ConfigurationError(
            f"/dev/shm has {free:.0f} MiB free, and this engine needs at least {_SHARED_MEMORY_MIB}. "
            + SHARED_MEMORY_CURE
        )


def default_max_num_seqs(gpu: Gpu) -> int:
    """What vLLM 0.32 picks for this GPU, in `EngineArgs.get_batch_defaults`."""
    return 1024 if gpu.memory_mib >= 70 * 1024 and "a100" not in gpu.name.lower() else 256


def serve_command(
    options: EngineOptions,
    program: Path,
    folder: Path,
    config: Mapping[str, Any],
    gpus: Sequence[Gpu],
    chosen: Mapping[str, Any],
) -> Command:
    """The command for the model in `folder`. `chosen` are flags that the caller decided."""
    flags: dict[str, Any] = {
        "host": "127.0.0.1",
        "served-model-name": options.model_name,
        "enable-prefix-caching": None,
        # By default a sliding-window or hybrid model keeps a prefix only once a second request has
        # computed it again. This is the text "None", which vLLM reads as "keep every block".
        "prefix-cache-retention-interval": "None",
        "enable-prompt-tokens-details": None,
        "disable-uvicorn-access-log": None,
        # Otherwise a constrained model can emit whitespace until it runs out of tokens.
        "structured-outputs-config": {"backend": "xgrammar", "disable_any_whitespace": True},
        # The model's full context if the cache can hold it, else as much as fits.
        "max-model-len": "auto",
        **({"gpu-memory-utilization": options.gpu_memory_utilization} if gpus else _cpu_flags()),
        **{name.replace("_", "-"): getattr(options, name) for name in options.given(*_OPTION_FLAGS)},
        **chosen,
    }
    if chosen.get("runner") == "pooling":
        # vLLM turns the cache on for the models that suit it. Forced on others, it gives wrong vectors.
        del flags["enable-prefix-caching"]
        # vLLM would run any other pooling model in float16, which few CPUs have instructions for.
        if not (gpus or options.dtype or "bfloat16" in (config.get("dtype"), config.get("torch_dtype"))):
            flags["dtype"] = "float32"
    notes: tuple[str, ...] = ()
    if options.quantization not in (None, "auto", "none"):
        flags["quantization"] = options.quantization
    elif options.quantization == "auto":
        # vLLM follows a quantized model's own config by itself.
        if own := config.get("quantization_config"):
            notes = (f"quantization=auto followed the model's config ({own.get('quant_method')})",)
        elif gpus and all(gpu.has_fp8 for gpu in gpus):
            flags["quantization"] = "fp8"
            notes = (f"quantization=auto chose fp8 on {gpus[0].name}",)
    for name, value in user_flags(options).items():
        flags.pop(name.removeprefix("no-"), None)
        flags[name] = value
    replicas, seqs = _split_devices(gpus, flags), _running_requests(gpus, flags)
    api_servers = min(
        seqs // _SEQS_PER_API_SERVER, (os.cpu_count() or 1) // len(replicas) // _CPUS_PER_API_SERVER
    )
    # With data parallelism vLLM starts one for each rank by itself.
    if gpus and api_servers > 1 and _parallel_size(flags, "data") == 1:
        flags.setdefault("api-server-count", api_servers)

    shared = {
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # Importing Beam's handlers turns vLLM's log off for the whole process.
        "VLLM_CONFIGURE_LOGGING": "1",
        "VLLM_API_KEY": "",
        **({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus else _cpu_environment()),
        **(options.env_vars or {}),
    }
    return Command(
        arguments=[str(program), "serve", str(folder), *_as_arguments(flags)],
        environments=[{**shared, **devices} for devices in replicas],
        max_in_flight=2 * seqs,  # Half of them wait inside vLLM, so that no step runs short.
        notes=notes,
    )


def _cpu_flags() -> dict[str, Any]:
    # Compiling takes minutes on a CPU, and its default block of 128 tokens hides short prefixes.
    return {"enforce-eager": None, "block-size": 32, "dtype": "auto" if cpu_has_bfloat16() else "float32"}


def _cpu_environment() -> dict[str, str]:
    cache_gib = min(8, max(1, psutil.virtual_memory().available // 2**30 // 8))
    environment = {"VLLM_CPU_KVCACHE_SPACE": str(cache_gib)}
    if (os.cpu_count() or 1) <= 2:
        # The model gets one core either way. A process of its own would make the start slower, and
        # the scheduler would busy-wait for it on the core that the API server needs.
        environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    return environment


def _running_requests(gpus: Sequence[Gpu], flags: Mapping[str, Any]) -> int:
    """How many a replica works on at once."""
    default = default_max_num_seqs(gpus[0]) if gpus else _CPU_MAX_NUM_SEQS
    default *= 2 if flags.get("performance-mode") == "throughput" else 1
    return int(flags.get("max-num-seqs", default)) * _parallel_size(flags, "data")


def _parallel_size(flags: Mapping[str, Any], *kinds: str) -> int:
    return math.prod(int(flags.get(f"{kind}-parallel-size", 1)) for kind in kinds)


def _split_devices(gpus: Sequence[Gpu], flags: Mapping[str, Any]) -> list[dict[str, str]]:
    if not gpus:
        return [{}]
    each = _parallel_size(flags, "tensor", "pipeline", "data")
    if each > len(gpus):
        raise ConfigurationError(
            f"One replica needs {each} GPUs, and this machine has {len(gpus)}. Lower tensor_parallel_size."
        )
    starts = range(0, len(gpus) - each + 1, each)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpu.device for gpu in gpus[i : i + each])} for i in starts]


def _as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """None stands for a flag without a value, as it does in Beam's handlers."""
    words = []
    for name, value in flags.items():
        if value is None or isinstance(value, bool):
            words.append(f"--no-{name}" if value is False else f"--{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        else:
            words += [f"--{name}", json.dumps(value) if isinstance(value, Mapping) else str(value)]
    return words
