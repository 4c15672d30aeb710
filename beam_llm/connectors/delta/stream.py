"""Appends a stream to a table, in one commit for each window."""

import dataclasses
import hashlib
import pickle
import random
from typing import Any

import apache_beam as beam

from beam_llm.batching.gather import Gather
from beam_llm.connectors.base import Staged, Write
from beam_llm.connectors.delta.sink import DeltaSink
from beam_llm.connectors.delta.table import TablePath
from beam_llm.connectors.streams import StreamSink
from beam_llm.core.block import to_blocks
from beam_llm.core.row import Row

_WRITERS = 4
_FILE_ROWS = 100_000
_GATHERED_BYTES = 32 << 20
_COMMIT_FILES = 10_000


class DeltaStream(StreamSink):
    """A Delta table, which the first commit creates if there is none.

    Windows are by the clock and not by the messages' times. So no row is ever late, and a job that
    works through a backlog commits as often as any other.
    """

    def __init__(self, path: TablePath, window_secs: float) -> None:
        self._sink = DeltaSink(path)
        self.name = self._sink.name
        self._window_secs = window_secs

    def prepare(self, write: Write) -> None:
        self._sink.check(write)

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        return self._sink.fit(values, write)

    def append(self, write: Write) -> beam.PTransform:
        return _Append(self._sink, write, self._window_secs)


class _Append(beam.PTransform):
    def __init__(self, sink: DeltaSink, write: Write, window_secs: float) -> None:
        super().__init__()
        self._sink, self._write, self._window_secs = sink, write, window_secs

    def expand(self, rows: beam.PCollection) -> None:
        # A stream's bundles are small, and each would otherwise be a file.
        gather_rows = Gather(_FILE_ROWS, _GATHERED_BYTES, self._window_secs / 2, _size)
        gather_files = Gather(_COMMIT_FILES, _GATHERED_BYTES, self._window_secs, _size)
        _ = (
            rows
            | "PickWriter" >> beam.Map(_with_writer)
            | "GatherRows" >> beam.ParDo(gather_rows)
            | "Ungroup" >> beam.FlatMapTuple(lambda _, members: to_blocks(members, None))
            | "WriteFiles" >> self._sink.stage(self._write)
            | "OneCommitter" >> beam.Map(_with_committer)
            | "GatherFiles" >> beam.ParDo(gather_files)
            # Which files a window has depends on the clock, and a retried commit must get the same.
            | "FixWindows" >> beam.Reshuffle()
            | "DropKey" >> beam.Values()
            | "Commit" >> beam.Map(_commit, self._sink, self._write)
        )


def _commit(staged: list[Staged], sink: DeltaSink, write: Write) -> None:
    """Every file has a name of its own, so together they name the window."""
    paths = "\n".join(sorted(file.receipt["path"] for file in staged))
    token = f"{write.token}/{hashlib.blake2b(paths.encode(), digest_size=16).hexdigest()}"
    sink.commit(staged, dataclasses.replace(write, token=token))


def _size(value: Any) -> int:
    return len(pickle.dumps(value))


def _with_writer(row: Row) -> tuple[int, Any]:
    return random.randrange(_WRITERS), row


def _with_committer(file: Staged) -> tuple[int, Any]:
    return 0, file
