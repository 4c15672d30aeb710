"""The step that sends ranges."""

import time
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from beam_llm.core import beam_internals, progress
from beam_llm.core.block import BLOCK_BYTES, Block, batched
from beam_llm.core.coders import BlockCoder
from beam_llm.engine.client import engine_for
from beam_llm.engine.spec import EngineSpec
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.checkpoint_entry import CheckpointEntry
from beam_llm.inference.hash_join import unpacked
from beam_llm.inference.packing import Packed
from beam_llm.inference.sender import Answered, Chunk, Sender
from beam_llm.inference.workload import EncodedBlock, Workload

_CHUNK_BYTES = 48 << 20
_POLL_SECS = 0.05
_MEMORY = attrgetter("memory")

for _kind in (Block, EncodedBlock, Answered):
    beam.coders.registry.register_coder(_kind, BlockCoder)


@beam.typehints.with_output_types(Answered)
class Send(beam.DoFn):
    """From ranges to `Answered` blocks. A bundle ends only once its replies are durable."""

    def __init__(self, workload: Workload, checkpoint: Checkpoint | None, monitor: progress.Monitor) -> None:
        self._workload, self._checkpoint, self._monitor = workload, checkpoint, monitor

    def start_bundle(self) -> None:
        self._sender = Sender(self._workload, self._checkpoint, self._monitor)

    def process(self, element: Any) -> Iterator[Any]:
        number, parts = element
        rows = (packed for is_stored, packed in parts if not is_stored)
        chunks = map(_to_chunk, batched(rows, _MEMORY, _CHUNK_BYTES))
        yield from self._emit(
            self._sender.send(chunks, number, map(CheckpointEntry._make, unpacked(parts, stored=True)))
        )
        self._wait_for_turn()

    def finish_bundle(self) -> Iterator[Any]:
        yield from self._emit(self._sender.drain())
        self._sender.close()
        self._wait_for_turn()

    def teardown(self) -> None:
        if hasattr(self, "_sender"):
            self._sender.close()

    def _wait_for_turn(self) -> None:
        """A runner hands a free thread its next range at once, however much its engine already has to do."""
        while not engine_for(self._workload.tasks[0].engine).wants_more():
            self._monitor.raise_if_cancelled()
            time.sleep(_POLL_SECS)

    def _emit(self, blocks: Iterable[Answered]) -> Iterator[Any]:
        try:
            for answered in blocks:
                yield GlobalWindows.windowed_value(answered)
        except BaseException:  # Also if a later step fails, which closes this generator.
            self._sender.close()
            raise


def close_with_pipeline(pipeline: beam.Pipeline, spec: EngineSpec) -> None:
    """A local runner's workers are threads of this process, which may live on, as a notebook does.

    Outside `with Pipeline()`, the engine ends with the process.
    """
    release = engine_for(spec).acquire()
    if exit_stack := beam_internals.exit_stack(pipeline):
        exit_stack.callback(release)


def _to_chunk(parts: list[Packed]) -> Chunk:
    runs = batched(parts, _MEMORY, BLOCK_BYTES)
    return Chunk(
        [EncodedBlock.concat([part.unpack() for part in run]) for run in runs], sum(map(_MEMORY, parts))
    )
