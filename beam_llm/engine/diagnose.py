"""Reads a failed engine's log for a cause that an option can fix."""

import re

from beam_llm.core.errors import BeamLLMError, ConfigurationError, EngineError

SHARED_MEMORY_CURE = (
    "vLLM's processes talk through /dev/shm. Enlarge it with `docker run --shm-size=2g` or "
    "`mount -o remount,size=2g /dev/shm`. Where that cannot be done, as on Dataflow, take a GPU that "
    "holds the model alone, or set quantization, and leave tensor_parallel_size out."
)
# Starting again cannot help with any of these. The first that matches is shown.
CURES = {
    r"unrecognized arguments|error: argument --": (
        "vLLM does not know a flag or its value. Correct vllm_server_kwargs, or the option that it names."
    ),
    r"estimated maximum model length|larger than the maximum number of tokens that can be stored": (
        "The cache cannot hold one request of the full length. Lower max_model_len."
    ),
    r"Cannot auto-fit max_model_len": (
        "The model leaves no memory for the cache. Raise gpu_memory_utilization or tensor_parallel_size, "
        "or set quantization. On a CPU, raise VLLM_CPU_KVCACHE_SPACE in env_vars."
    ),
    r"is greater than the derived max_model_len": "The model's context is shorter. Lower max_model_len.",
    r"less than desired (GPU|CPU) memory utilization": (
        "Something else is using the memory. Stop it, or lower gpu_memory_utilization."
    ),
    r"Insufficient space in /dev/shm|creating shared memory segment /dev/shm": SHARED_MEMORY_CURE,
    r"[Oo]ut of memory|OutOfMemoryError|No available memory for the cache blocks": (
        "The model does not fit in memory. Raise tensor_parallel_size, set quantization, "
        "or lower max_num_seqs or max_num_batched_tokens."
    ),
    r"driver on your system is too old|driver version is insufficient|unsupported display driver": (
        "The NVIDIA driver is too old for this vLLM. Update it, or try "
        'env_vars={"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}.'
    ),
    r"Failed to infer device type|libcuda\.so\S* cannot open": (
        "This vLLM is built for a GPU and found none. Run `beam-llm doctor`."
    ),
    r"trust_remote_code=True": "The model ships its own code. If you trust it, set trust_remote_code.",
    r"are not supported for now|does not recognize this architecture": (
        "This vLLM does not know the model's architecture. Upgrade vLLM, or change model_name."
    ),
    r"does not support LoRA|Call to add_lora method failed": (
        "vLLM cannot apply an adapter to this model. Check adapters, and that model_name is their base model."
    ),
    r"Bfloat16 is only supported": 'This GPU has no bfloat16. Set dtype="float16".',
    r"does not support float16": "This model is unstable in float16. Leave dtype out.",
    r"no kernel image is available": "This vLLM is not built for this GPU. Use a newer GPU.",
}
_LINES_SHOWN = 25


def explain_failure(what: str, log: str, log_file: str) -> BeamLLMError:
    """The error to raise: what happened, the end of the log, and the cure if one is known."""
    lines = log.splitlines()
    shown = lines[-_LINES_SHOWN:]
    for pattern, cure in CURES.items():
        if cause := next((line for line in lines if re.search(pattern, line)), None):
            # The cause is often far above the end, in the log of a child process.
            tail = "\n".join(shown if cause in shown else [cause, "...", *shown])
            return ConfigurationError(f"{what} The end of {log_file}:\n{tail}\n\n{cure}")
    return EngineError(f"{what} The end of {log_file}:\n" + "\n".join(shown))
