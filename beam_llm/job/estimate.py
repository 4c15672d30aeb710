"""The bill in advance: reads a job's input as `plan` does, and times its engine."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from beam_llm.connectors.base import Source
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.engine.client import engine_for
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.workload import Workload
from beam_llm.job.spec import JobSpec
from beam_llm.planning.estimate import Estimate, make_estimate
from beam_llm.planning.load import Load
from beam_llm.planning.planner import make_plan


def estimate_job(
    spec: JobSpec, source: Source, workload: Workload, root: str | None, hourly_cost: float | None
) -> Estimate | None:
    """None if the job would send nothing. `root` is that of its checkpoint."""
    read: Counter[str] = Counter()

    def counted(block: Block) -> Block:
        read.update(rows=len(block), bytes=block.nbytes)
        return block

    progress.set_status("Reading the input for the estimate")
    blocks = map(counted, source.blocks(spec.limit))
    checkpoint = Checkpoint(root, "plan", compacts=False) if root else None
    plan, survey = make_plan(blocks, workload, checkpoint, gpu_type=None)
    if not plan.prompt_tokens:
        progress.set_status("")
        progress.warn("There is no estimate, since every row is checkpointed already or would fail.")
        return None
    rows = plan.rows if survey.is_whole else _count_rows(source, spec.limit, read["rows"], blocks)
    load = Load(workload, survey, source.blocks(spec.limit), read["bytes"] / read["rows"])
    engine = engine_for(workload.tasks[0].engine).servers.description
    estimate = make_estimate(plan, rows, load, engine, hourly_cost)
    return dataclasses.replace(estimate, notes=(*estimate.notes, *_caveats(spec)))


def _caveats(spec: JobSpec) -> Iterator[str]:
    if not (spec.is_local or spec.endpoint):
        yield f"The workers of {spec.runner} were not measured. For their figure, try on such a machine."
    if spec.merges:
        yield "It counts every row of the input. A merge or a retry sends only those that the output needs."


def _count_rows(source: Source, limit: int | None, read: int, rest: Iterator[Block]) -> int:
    """A table's own count does not depend on the size of a row. Without one, the rest has to be read."""
    if (rows := source.estimate_rows(1)) and rows == source.estimate_rows(2):
        return min(rows, limit or rows)
    return read + sum(map(len, rest))
