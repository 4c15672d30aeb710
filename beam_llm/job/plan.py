"""`plan`: what a job would cost, from the same options and the same code that would run it."""

from typing import Any

from beam_llm.connectors.locations import Cloud, open_sink
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.job.prepare import checkpoint_root, open_input, with_field_orders
from beam_llm.job.run import parse_job
from beam_llm.planning.planner import make_plan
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
    named = {
        "input_source": input_source,
        "model_name": model_name,
        "output_table": output_table or _NO_OUTPUT,
    }
    spec, beam_options = parse_job({**named, **options}, pipeline_options)
    if spec.is_stream:
        raise ConfigurationError(
            f"{spec.input_source} is a stream, and a plan would take its messages. Plan a file of examples."
        )
    source, workload = open_input(spec, beam_options)
    root = storage.absolute(spec.checkpoint_path) if spec.checkpoint_path else None
    if output_table:
        sink = open_sink(spec.output_table, Cloud.of(beam_options), partition_by=spec.partition_by)
        root = checkpoint_root(spec, beam_options, source, sink)
    workload = with_field_orders(spec, source, workload, root)
    checkpoint = Checkpoint(root, "plan", compacts=False) if root else None
    return make_plan(
        source.blocks(spec.limit), workload, checkpoint, None if spec.is_local else spec.gpu_type
    )
