"""Beam's worker options, derived from a job's GPUs and model. What the user set is never changed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import EngineOptions
from beam_llm.dataflow.options import DataflowOptions
from beam_llm.dataflow.shapes import GPUS, Shape, check_fit, choose_shape
from beam_llm.engine.command import user_flags
from beam_llm.models import ResolvedModel

# A batch ends with its slowest request, so only other threads' batches keep an engine full.
_THREADS_PER_REPLICA = 16
# A stream's thread waits for a batch that may be one row, so it takes a thread to fill a request slot.
_STREAM_THREADS_PER_REPLICA = 512
_MAX_THREADS = 2048
_MIN_VCPUS_PER_GPU = 12
# A replica answers fewer rows than this in about the time that its machine takes to start.
_MIN_ROWS_PER_REPLICA = 10_000
# The system, and the worker image both packed and unpacked.
_BASE_DISK_GB = 70
_ACCELERATOR = "worker_accelerator="
_ONE_PROCESS, _PROCESS_PER_VCPU = "no_use_multiple_sdk_containers", "use_multiple_sdk_containers"
# A machine's processes run in one container, and so share its model and its engines.
_ONE_CONTAINER = "use_sibling_sdk_workers"


def worker_options(
    options: DataflowOptions,
    engine: EngineOptions,
    model: ResolvedModel | None,
    given: Mapping[str, Any],
    *,
    limit: int | None = None,
    streaming: bool = False,
) -> tuple[dict[str, Any], dict[str, int]]:
    """What to lay over the `given` Beam options, and the `num_gpus` and `concurrency` that result.

    With no `model`, whatever depends on it is left out.
    """
    fleet: dict[str, int] = {}
    experiments, services = listed(given.get("experiments")), listed(given.get("dataflow_service_options"))
    derived: dict[str, Any] = {}
    replicas_each = 1
    if not engine.endpoint:
        if own := _accelerator_in(given):
            shape = _shape_of_accelerator(own, options, engine, model, given.get("machine_type"))
        else:
            shape = _shape(options, engine, model, given.get("machine_type"))
            services.append(_accelerator(options, shape))
        if limit and not given.get("num_workers"):
            shape = _limited(shape, limit)
        derived |= _worker_count(shape.workers, given)
        workers = derived["num_workers"]
        fleet = {"num_gpus": workers * shape.gpus_each, "concurrency": workers * shape.replicas_each}
        derived["machine_type"] = shape.machine_type
        replicas_each = shape.replicas_each
        if model:
            derived["disk_size_gb"] = _BASE_DISK_GB + 10 * math.ceil(model.size_bytes * 1.1 / 1e10)
    if options.reservation:
        if not (given.get("worker_zone") or given.get("zone")):
            raise ConfigurationError("a reservation is in one zone. Name it in Beam's option worker_zone.")
        services.append("automatically_use_created_reservation")
    per_replica = (engine.max_in_flight or _STREAM_THREADS_PER_REPLICA) if streaming else 0
    # One Python process passes too few of a table's rows for several replicas.
    wants_processes = _PROCESS_PER_VCPU in experiments or (replicas_each > 1 and not streaming)
    if wants_processes and _ONE_PROCESS not in experiments:
        experiments.append(_ONE_CONTAINER)
        threads = math.ceil(per_replica / _MIN_VCPUS_PER_GPU) or 1
    else:
        experiments.append(_ONE_PROCESS)
        threads = max(per_replica, _THREADS_PER_REPLICA) * replicas_each
    derived["number_of_worker_harness_threads"] = min(threads, _MAX_THREADS)  # Of each process.
    return {
        **{name: value if given.get(name) is None else given[name] for name, value in derived.items()},
        "experiments": list(dict.fromkeys(experiments)),
        "dataflow_service_options": list(dict.fromkeys(services)),
    }, fleet


def without_gpus(options: Mapping[str, Any]) -> dict[str, Any]:
    """Beam's options for a job with nothing to do: one small machine."""
    kept = {name: value for name, value in options.items() if not name.startswith(("disk_", "min_cpu_"))}
    for name in ("experiments", "dataflow_service_options"):
        kept[name] = [each for each in listed(options.get(name)) if not each.startswith(_ACCELERATOR)]
    small = {"machine_type": "e2-standard-2", "disk_size_gb": _BASE_DISK_GB}
    return kept | small | _worker_count(1, {})


def accelerator_fields(beam_options: Mapping[str, Any]) -> dict[str, str]:
    """The `type`, `count` and so on of the workers' GPUs. Empty if they have none."""
    parts = _accelerator_in(beam_options).removeprefix(_ACCELERATOR).split(";")
    return dict(part.partition(":")[::2] for part in parts if part)


def listed(value: Any) -> list[str]:
    """One of Beam's repeatable options, as a new list."""
    return [value] if isinstance(value, str) else list(value or ())


def _accelerator_in(beam_options: Mapping[str, Any]) -> str:
    # A template's launcher passes service options as experiments.
    given = listed(beam_options.get("dataflow_service_options")) + listed(beam_options.get("experiments"))
    return next((each for each in given if each.startswith(_ACCELERATOR)), "")


def _limited(shape: Shape, limit: int) -> Shape:
    useful = math.ceil(limit / (_MIN_ROWS_PER_REPLICA * shape.replicas_each))
    if useful >= shape.workers:
        return shape
    progress.warn(
        f"For {limit:,} rows, the job takes {useful} of its {shape.workers} machines. "
        "For more, set Beam's option num_workers."
    )
    return replace(shape, workers=useful)


def _shape(
    options: DataflowOptions, engine: EngineOptions, model: ResolvedModel | None, machine_type: str | None
) -> Shape:
    flags, (tensor, replica_gpus) = user_flags(engine), _parallelism(engine)
    weights_gb = _weights_gb(model) if model else 0
    shape = choose_shape(options, replica_gpus, weights_gb, machine_type)
    if model:
        _check_heads(model, tensor)
        # With these, the files' size no longer tells how much GPU memory they take.
        shrinks = any(name == "quantization" or "offload" in name for name in flags)
        if engine.quantization in (None, "none") and not shrinks:
            share = float(flags.get("gpu-memory-utilization", engine.gpu_memory_utilization))
            check_fit(options.gpu_type, replica_gpus, weights_gb, share)
    return shape


def _shape_of_accelerator(
    accelerator: str,
    options: DataflowOptions,
    engine: EngineOptions,
    model: ResolvedModel | None,
    machine_type: str | None,
) -> Shape:
    """The machines for a `worker_accelerator` that the user wrote, which may be any that Dataflow has."""
    options.refuse("gpu_type", "flex_start", because="beside a worker_accelerator of your own")
    fields = accelerator_fields({"experiments": accelerator})
    count, replica_gpus = fields.get("count", ""), _parallelism(engine)[1]
    if not count.isdecimal() or int(count) < replica_gpus:
        raise ConfigurationError(f"worker_accelerator needs count:{replica_gpus} or more, for one replica.")
    gpus, needed_gb = int(count), _weights_gb(model) if model else 0
    machines = [m for gpu in GPUS.values() if gpu.accelerator == fields.get("type") for m in gpu.machines]
    fitting = (m.name for m in machines if m.gpus == gpus and m.memory_gb > needed_gb)
    if not (machine_type := machine_type or next(fitting, None)):
        raise ConfigurationError(f"no machine is known for {accelerator}. Name one in machine_type.")
    replicas = options.concurrency or options.num_gpus / replica_gpus
    return Shape(machine_type, math.ceil(replicas / (gpus // replica_gpus)), gpus, gpus // replica_gpus)


def _accelerator(options: DataflowOptions, shape: Shape) -> str:
    # The order matters to Dataflow, and its default driver is too old for CUDA 13.
    parts = [f"type:{GPUS[options.gpu_type].accelerator}", f"count:{shape.gpus_each}"]
    parts += ["install-nvidia-driver:latest", *(["provisioning_model:FLEX_START"] * options.flex_start)]
    return _ACCELERATOR + ";".join(parts)


def _worker_count(workers: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Dataflow scales by CPU use, which says nothing of a GPU. So the count is fixed, unless asked."""
    most = given.get("max_num_workers")
    workers = given.get("num_workers") or min(workers, most or workers)
    if most and most > workers:
        return {"num_workers": workers}
    return {"num_workers": workers, "max_num_workers": workers, "autoscaling_algorithm": "NONE"}


def _parallelism(engine: EngineOptions) -> tuple[int, int]:
    """The GPUs that share a layer, and all the GPUs of a replica."""
    flags = {"tensor-parallel-size": engine.tensor_parallel_size, **user_flags(engine)}
    sizes = [str(flags.get(f"{kind}-parallel-size", 1)) for kind in ("tensor", "pipeline", "data")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ConfigurationError("vllm_server_kwargs: a parallel size must be a whole number above 0.")
    return int(sizes[0]), math.prod(map(int, sizes))


def _weights_gb(model: ResolvedModel) -> float:
    """vLLM loads 32-bit weights as 16-bit ones."""
    is_wide = "float32" in (model.config.get("dtype"), model.config.get("torch_dtype"))
    return model.size_bytes / (2e9 if is_wide else 1e9)


def _check_heads(model: ResolvedModel, tensor: int) -> None:
    heads = (model.config.get("text_config") or model.config).get("num_attention_heads")
    if isinstance(heads, int) and heads % tensor:
        raise ConfigurationError(
            f"the model's {heads} attention heads cannot be split over {tensor} GPUs. "
            f"Use tensor_parallel_size={math.gcd(heads, tensor)}."
        )
