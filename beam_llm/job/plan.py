"""`plan`: what a job would cost, from the same options and the same code that would run it."""

from collections.abc import Mapping
from typing import Any

from beam_llm.connectors.base import Source
from beam_llm.connectors.locations import Cloud, open_sink
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.job.prepare import checkpoint_root, open_input, with_field_orders
from beam_llm.job.run import parse_job
from beam_llm.job.spec import JobSpec
from beam_llm.planning.result import Plan

_NO_OUTPUT = "unwritten.jsonl"


def plan(
    input_source: Any = None,
    model_name: str | None = None,
    output_table: Any = None,
    *,
    pipeline_options: Any = None,
    **options: Any,
) -> Plan:
    """Tells what `run_inference` would send and compute. Needs no engine or weights, and writes nothing.

    It takes the arguments of `run_inference`. `output_table` may be left out: it only serves to
    find the default checkpoint of an unfinished run. Print the result to read it.

    Raises:
        ConfigurationError: Something is wrong with an option, the input or the model.
    """
    from beam_llm.planning.planner import make_plan  # `preview` shares this module, and seldom plans.

    named = {"input_source": input_source, "model_name": model_name, "output_table": output_table}
    spec, beam_options = parse_dry_run({**named, **options}, pipeline_options, "plan")
    source, workload = open_input(spec, beam_options)
    root = find_checkpoint(spec, beam_options, source)
    workload = with_field_orders(spec, source, workload, root)
    checkpoint = Checkpoint(root, "plan", compacts=False) if root else None
    gpu_type = None if spec.is_local else spec.gpu_type
    return make_plan(source.blocks(spec.limit), workload, checkpoint, gpu_type)[0]


def parse_dry_run(
    options: dict[str, Any], pipeline_options: Any, verb: str
) -> tuple[JobSpec, dict[str, Any]]:
    """As `parse_job`, for a job that will not be run, and so needs no output."""
    output_table = options.get("output_table") or _NO_OUTPUT
    spec, beam_options = parse_job({**options, "output_table": output_table}, pipeline_options)
    if spec.is_stream:
        raise ConfigurationError(
            f"{spec.input_source} is a stream, and to {verb} it would take its messages. "
            f"{verb.capitalize()} a file of examples."
        )
    return spec, beam_options


def find_checkpoint(spec: JobSpec, beam_options: Mapping[str, Any], source: Source) -> str | None:
    """The folder that the job would use, as far as its options tell."""
    if spec.output_table == _NO_OUTPUT:
        return storage.absolute(spec.checkpoint_path) if spec.checkpoint_path else None
    sink = open_sink(spec.output_table, Cloud.of(beam_options), partition_by=spec.partition_by)
    return checkpoint_root(spec, beam_options, source, sink)
