"""`Generate`: rows in, rows out."""

import dataclasses
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam

from beam_llm.core import storage
from beam_llm.core.beam_internals import restore_windowing
from beam_llm.core.block import BLOCK_BYTES, Block, row_size
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.progress import monitor_for
from beam_llm.core.row import Row
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.packing import Packer
from beam_llm.inference.send import Send, close_with_pipeline
from beam_llm.inference.shuffle import ShuffleByRange
from beam_llm.inference.stream import AnswerStream, in_their_places, place_of
from beam_llm.inference.workload import Workload
from beam_llm.tasks.spec import GenerateSpec


class Generate(beam.PTransform):
    """Answers each row with a model. Gives one dict for each: its own columns, and the answer's.

    A row is a dict, a `beam.Row`, a named tuple, a dataclass, or a prompt as plain text. A row that
    fails has the reason in `model_output_error`; a failure of the engine fails the pipeline.

    Args:
        model_name: A Hugging Face id, a local or `gs://` folder, `models:/name`, or with
            `endpoint`, the name that the server knows.
        **options: The prompt, sampling, model, engine, batching and output options in
            docs/options.md, and `checkpoint_path`.
    """

    def __init__(self, model_name: str, **options: Any) -> None:
        super().__init__()
        self._spec = GenerateSpec.parse(model_name=model_name, **options)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        spec = self._spec
        if not elements.is_bounded:
            spec.refuse("checkpoint_path", because="in a stream, which the runner checkpoints")
        workload = Workload.of(spec, bounded=elements.is_bounded, typed=False)
        close_with_pipeline(elements.pipeline, workload.tasks[0].engine)
        rows = elements | "ToRows" >> beam.ParDo(_ToRow(workload, spec.prompt_column))
        if elements.is_bounded:
            answered = self._answer_table(rows, workload)
        else:
            answered = rows | "AnswerRows" >> AnswerStream(workload)
        return answered | "ToDicts" >> beam.Map(lambda row: row.values).with_output_types(dict[str, Any])

    def _answer_table(self, rows: beam.PCollection, workload: Workload) -> beam.PCollection:
        path = self._spec.checkpoint_path
        checkpoint = Checkpoint(storage.absolute(path), uuid.uuid4().hex) if path else None
        placed = rows | "NotePlaces" >> beam.Map(_with_place)
        if not rows.windowing.is_default():
            placed = placed | "LeaveWindows" >> beam.WindowInto(beam.window.GlobalWindows())
        answered = (
            placed
            | "Gather"
            >> beam.BatchElements(BLOCK_BYTES, BLOCK_BYTES, element_size_fn=_size, record_metrics=False)
            | "Encode" >> beam.Map(_encode, workload)
            | ShuffleByRange(workload, checkpoint, Packer())
            | "Send" >> beam.ParDo(Send(workload, checkpoint, monitor_for(None)))
            | "RestorePlaces" >> beam.FlatMap(in_their_places)
        )
        return restore_windowing(answered, rows)


def _with_place(
    row: Any, timestamp: Any = beam.DoFn.TimestampParam, window: Any = beam.DoFn.WindowParam
) -> Any:
    return row, place_of(timestamp, window)


def _size(placed: Any) -> int:
    return row_size(placed[0])


def _encode(placed: Any, workload: Workload) -> Any:
    rows, places = zip(*placed, strict=True)
    return workload.encode(dataclasses.replace(Block.from_rows(rows), places=list(places)))


class _ToRow(beam.DoFn):
    def __init__(self, workload: Workload, text_column: str) -> None:
        self._workload = workload
        self._text_column = text_column
        self._checked: set[str] = set()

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
                f"Generate takes dicts, rows or text, not {type(element).__name__}. Map it to a dict first."
            )
        if not self._checked.issuperset(values):
            self._workload.check_clashes(values)
            self._checked.update(values)
        yield Row(values)
