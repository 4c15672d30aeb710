"""`Generate` and `Embed`: rows in, rows out."""

import dataclasses
import itertools
import math
import numbers
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsIter, AsSingleton, TaggedOutput
from apache_beam.typehints.row_type import RowTypeConstraint

from beam_llm.core import storage
from beam_llm.core.beam_internals import restore_windowing
from beam_llm.core.block import BLOCK_BYTES, Block, row_size
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.progress import monitor_for
from beam_llm.core.row import Row
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.field_orders import keep_orders, order_fields
from beam_llm.inference.packing import Packer
from beam_llm.inference.send import Send, close_with_pipeline
from beam_llm.inference.shuffle import ShuffleByRange
from beam_llm.inference.stream import AnswerStream, in_their_places, place_of
from beam_llm.inference.workload import Workload
from beam_llm.schemas import table_schema
from beam_llm.tasks.build import PromptTask
from beam_llm.tasks.embed import EmbedTask
from beam_llm.tasks.generate import GenerateTask
from beam_llm.tasks.prompts import columns_read
from beam_llm.tasks.spec import GenerateSpec


class Generate(beam.PTransform):
    """Answers each row with a model. Gives one dict for each: its own columns, and the answer's.

    A row is a dict, a `beam.Row`, a named tuple, a dataclass, or a prompt as plain text. A row that
    fails has the reason in `model_output_error`; a failure of the engine fails the pipeline.

    Args:
        model_name: A Hugging Face id, a local or `gs://` folder, `models:/name`, or with
            `endpoint`, the name that the server knows.
        **options: The task, prompt, sampling, model, engine, batching and output options in
            docs/options.md, and `checkpoint_path`.
    """

    def __init__(self, model_name: str, **options: Any) -> None:
        super().__init__()
        self._spec = GenerateSpec.parse(model_name=model_name, **options)

    def output_schema(self, input_schema: Any) -> pa.Schema:
        """The Arrow schema of the rows that it gives, such as `WriteToDelta` needs.

        Args:
            input_schema: The input's columns, as an Arrow schema or DDL text. A column that an
                option names must be among them.
        """
        given = table_schema(input_schema)
        # As a stream's, since those may have every batching option.
        workload = Workload.of(self._spec, bounded=False, typed=False)
        workload.check_columns(given.names, _input_name(workload))
        workload.check_clashes(given.names)
        schema = workload.output_schema(given)
        for output in (task.output for task in workload.tasks if isinstance(task, GenerateTask)):
            # A formatter that declares no type gets the one that a job would hold it to.
            if output.value_type is None:
                answer = pa.field(output.name, output.schema.arrow_type if output.schema else pa.string())
                schema = schema.set(schema.get_field_index(output.name), answer)
        return schema

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        spec = self._spec
        if not elements.is_bounded:
            spec.refuse("checkpoint_path", because="in a stream, which the runner checkpoints")
        workload = Workload.of(spec, bounded=elements.is_bounded, typed=False)
        if names := _declared_columns(elements.element_type):
            workload.check_columns(names, _input_name(workload))
        root = storage.absolute(spec.checkpoint_path) if spec.checkpoint_path else None
        workload = order_fields(workload, root)
        if root:
            keep_orders(workload, root)
        close_with_pipeline(elements.pipeline, workload.tasks[0].engine)
        rows = elements | "ToRows" >> beam.ParDo(_ToRow(workload, spec.prompt_column))
        if elements.is_bounded:
            answered = self._answer_table(rows, workload, root)
        else:
            answered = rows | "AnswerRows" >> AnswerStream(workload)
        return answered | "ToDicts" >> beam.Map(lambda row: row.values).with_output_types(dict[str, Any])

    def _answer_table(self, rows: beam.PCollection, workload: Workload, root: str | None) -> beam.PCollection:
        checkpoint = Checkpoint(root, uuid.uuid4().hex) if root else None
        placed = rows | "NotePlaces" >> beam.Map(_with_place)
        if not rows.windowing.is_default():
            placed = placed | "LeaveWindows" >> beam.WindowInto(beam.window.GlobalWindows())
        encoded = (
            placed
            | "Gather"
            >> beam.BatchElements(BLOCK_BYTES, BLOCK_BYTES, element_size_fn=_size, record_metrics=False)
            | "Encode" >> beam.FlatMap(_encode, workload).with_outputs("columns", main="blocks")
        )
        checked = (
            rows.pipeline
            | beam.Impulse()
            | "CheckColumns"
            >> beam.Map(lambda _, seen, own: _check_columns(seen, own), AsIter(encoded.columns), workload)
        )
        answered = (
            encoded.blocks
            | ShuffleByRange(workload, checkpoint, Packer())
            | "AwaitCheck" >> beam.Map(lambda each, _: each, AsSingleton(checked))
            | "Send" >> beam.ParDo(Send(workload, checkpoint, monitor_for(None)))
            | "RestorePlaces" >> beam.FlatMap(in_their_places)
        )
        return restore_windowing(answered, rows)


class Embed(Generate):
    """`Generate` with `task="embed"`: each row's `model_output` is a NumPy array of float32, or None."""

    def __init__(self, model_name: str, **options: Any) -> None:
        if options.get("task") not in (None, "embed"):
            raise ConfigurationError("Embed only embeds. For another task, use Generate.")
        super().__init__(model_name, **options | {"task": "embed"})


def _transform_name(workload: Workload) -> str:
    return "Embed" if isinstance(workload.tasks[0], EmbedTask) else "Generate"


def _input_name(workload: Workload) -> str:
    return f"the input of {_transform_name(workload)}"


def _with_place(
    row: Any, timestamp: Any = beam.DoFn.TimestampParam, window: Any = beam.DoFn.WindowParam
) -> Any:
    return row, place_of(timestamp, window)


def _size(placed: Any) -> int:
    return row_size(placed[0])


def _encode(placed: Any, workload: Workload) -> Iterator[Any]:
    rows, places = zip(*placed, strict=True)
    block = workload.encode(dataclasses.replace(Block.from_rows(rows), places=list(places)))
    names = [str(name) for name in set().union(*(row.values for row in rows))]
    has_requests = [not all(isinstance(each, RowError) for each in own) for own in block.requests]
    yield TaggedOutput("columns", (names, has_requests))
    yield block


def _declared_columns(element_type: Any) -> list[str]:
    """The columns of a collection of `beam.Row`s, named tuples or dataclasses. Empty for any other."""
    if isinstance(element_type, RowTypeConstraint):
        element_type = element_type.user_type
    if dataclasses.is_dataclass(element_type):
        return [field.name for field in dataclasses.fields(element_type)]
    return list(getattr(element_type, "_fields", ()))


def _check_columns(blocks: Iterable[Any], workload: Workload) -> Any:
    """Raises if no row has a column that an option names. `blocks` has (columns, which tasks ask) pairs.

    Dicts may leave out an optional column, so that passes unless it fails all of a task or looks misspelt.
    """
    present: set[str] = set()
    asking: set[int] = set()
    for names, has_any in blocks:
        present.update(names)
        asking.update(itertools.compress(itertools.count(), has_any))
    has_requests = len(asking) == len(workload.tasks)
    named = workload.input_columns().keys()
    absent, unused = named - present, present - named
    optional = {name for name in absent if has_requests and not did_you_mean(name, unused)}
    if present and absent - optional:
        workload.check_columns(sorted(present | optional), _input_name(workload))
    return True


def _is_nan(value: Any) -> bool:
    """Also true for pandas' other ways of writing a missing value."""
    if type(value) is str:
        return False
    if isinstance(value, numbers.Real):
        return not isinstance(value, numbers.Rational) and math.isnan(value)
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


class _ToRow(beam.DoFn):
    def __init__(self, workload: Workload, text_column: str) -> None:
        self._workload = workload
        self._text_column = text_column
        self._checked: set[str] = set()
        read = columns_read(cast(PromptTask, task).prompter for task in workload.tasks)
        self._read = None if read is None else (*read, *workload.pk_columns)

    def process(self, element: Any) -> Iterator[Any]:
        if isinstance(element, Mapping):
            values = dict(element)
        elif isinstance(element, str) or element is None:
            values = {self._text_column: element}
        elif hasattr(element, "_asdict"):
            values = element._asdict()
        elif dataclasses.is_dataclass(element) and not isinstance(element, type):
            values = dataclasses.asdict(element)
        else:
            raise ConfigurationError(
                f"{_transform_name(self._workload)} takes dicts, rows or text, not {type(element).__name__}. "
                "Map it to a dict first."
            )
        if not self._checked.issuperset(values):
            self._workload.check_clashes(values)
            self._checked.update(values)
        # A column that is only carried through keeps its NaN.
        for name in values if self._read is None else self._read:
            if _is_nan(values.get(name)):
                values[name] = None
        yield Row(values)
