"""A few rows of a job, answered by the job's own tasks with no pipeline."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from beam_llm.connectors.sample import SampledSource
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.options import InputOptions
from beam_llm.core.request import Prompt
from beam_llm.engine.client import engine_for
from beam_llm.inference.field_orders import field_orders
from beam_llm.inference.sender import Chunk
from beam_llm.inference.workload import Workload
from beam_llm.job.notebook import table_html
from beam_llm.job.plan import find_checkpoint, parse_dry_run
from beam_llm.job.prepare import open_input, with_field_orders
from beam_llm.job.spec import EstimateOptions, JobSpec
from beam_llm.planning.load import send_now
from beam_llm.tasks.base import EncodedRequest, Task

if TYPE_CHECKING:
    from beam_llm.planning.estimate import Estimate

_SAMPLE = 5
_KEEP_ENGINE_SECS = 600
_NOT_IN_PROMPT = ("image_columns", "adapter_column")


@dataclass(frozen=True, repr=False)
class Preview:
    """What `preview` found. A notebook shows it as a table.

    Attributes:
        rows: The rows as the job would write them, in the input's order.
        error_rows: How many of them failed.
        estimate: The whole job's tokens, hours and price, if they were asked for.
    """

    rows: list[dict[str, Any]]
    error_rows: int
    estimate: "Estimate | None"

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self.rows)

    def __repr__(self) -> str:
        return f"<Preview of {len(self.rows):,} rows, {self.error_rows:,} failed>"

    def _repr_html_(self) -> str:
        return table_html(self.to_pandas(), f"{len(self.rows):,} rows tried, {self.error_rows:,} failed")


class Exchange(NamedTuple):
    """What one task asked about one row, and what came of it."""

    inputs: dict[str, Any]
    """The columns that the task reads and `prompt` does not show."""
    prompt: Prompt | None
    columns: dict[str, Any]
    """The task's output columns. The answer is the first."""


class TriedRow(NamedTuple):
    number: int
    """From 1 to `total`, in the input's order."""
    total: int
    exchanges: list[Exchange]
    values: dict[str, Any]
    has_failed: bool


def try_job(options: dict[str, Any], pipeline_options: Any, on_row: Callable[[TriedRow], None]) -> Preview:
    """Calls `on_row` for each row as soon as it is answered."""
    given = {name: value for name, value in options.items() if value is not None}
    own = EstimateOptions.parse(**{name: given.pop(name, None) for name in EstimateOptions.model_fields})
    for name in given.keys() - JobSpec.model_fields.keys():
        if hint := did_you_mean(name, EstimateOptions.model_fields):
            raise ConfigurationError(f'unknown option "{name}".{hint}')
    # The order of fields and the estimate are those of the job without `sample`.
    sampling = InputOptions.parse(sample=given.pop("sample", _SAMPLE), input_query=given.get("input_query"))
    if "endpoint" not in given:
        given.setdefault("keep_engine_secs", _KEEP_ENGINE_SECS)
    spec, beam_options = parse_dry_run(given, pipeline_options, "try")
    source, workload = open_input(spec, beam_options)
    root = find_checkpoint(spec, beam_options, source) if own.estimate or field_orders(workload) else None
    workload = with_field_orders(spec, source, workload, root)
    if not (blocks := list(filter(None, SampledSource(source, sampling).blocks(spec.limit)))):
        raise ConfigurationError(f"{source.name} has no rows to try.")

    release = engine_for(workload.tasks[0].engine).acquire()
    try:
        rows, estimate = {}, None
        for row in _answer(workload, Block.concat(blocks)):
            rows[row.number] = row
            on_row(row)
        if own.estimate:
            from beam_llm.job.estimate import estimate_job  # It loads the tokenizer's library.

            estimate = estimate_job(spec, source, workload, root, own.hourly_cost)
    finally:
        release()
    failed = sum(row.has_failed for row in rows.values())
    return Preview([rows[number].values for number in sorted(rows)], failed, estimate)


def _answer(workload: Workload, rows: Block) -> Iterator[TriedRow]:
    rows.places = [(index, None) for index in range(len(rows))]
    inputs, encoded = rows.restored().values(), workload.encode(rows)
    identical = defaultdict(list)  # Together, so that they are numbered as a job numbers them.
    for index, row_id in enumerate(encoded.rows.ids):
        identical[row_id].append(encoded.take([index]))
    with closing(send_now(workload, (Chunk(blocks, 0) for blocks in identical.values()))) as answers:
        for answered in answers:
            index, [values] = rows.places.index(answered.rows.places[0]), answered.rows.values()
            exchanges = [
                _exchange(
                    task,
                    requests[index],
                    inputs[index],
                    {f.name: values[f.name] for f in workload.fields(task)},
                )
                for task, requests in zip(workload.tasks, encoded.requests, strict=True)
            ]
            yield TriedRow(index + 1, len(rows), exchanges, values, any(answered.rows.errors))


def _exchange(
    task: Task, request: EncodedRequest | RowError, row: dict[str, Any], columns: dict[str, Any]
) -> Exchange:
    prompt = None if isinstance(request, RowError) else task.prompt(request)
    unseen = [name for name, option in task.input_columns().items() if not prompt or option in _NOT_IN_PROMPT]
    return Exchange({name: row.get(name) for name in unseen}, prompt, columns)
