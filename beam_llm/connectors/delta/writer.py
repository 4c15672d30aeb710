"""Writes rows as Parquet files inside a table's folder, where they are invisible until a commit."""

import contextlib
import datetime
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.utils.windowed_value import WindowedValue

from beam_llm.connectors.base import Staged
from beam_llm.connectors.delta.layout import Layout
from beam_llm.connectors.delta.stats import file_stats
from beam_llm.core import storage
from beam_llm.core.block import Block

Partition = tuple[str | None, ...]
"""The partition columns' values, as the log spells them."""

_BUFFER_BYTES = 64 << 20
_FOLDER_NAME_CHARS = 200


class WriteFiles(beam.DoFn):
    """Gives a `Staged` for each file, in its rows' window.

    Every file has a name of its own, so a retried bundle leaves strays that no commit names.
    A file is written in one go from memory, so many partitions do not mean many open uploads.
    """

    def __init__(self, root: str, layout: Layout, buffer_bytes: int = _BUFFER_BYTES) -> None:
        self._root = root
        self._layout = layout
        self._buffer_bytes = buffer_bytes

    def start_bundle(self) -> None:
        self._batches: dict[tuple[str, Any, Partition], list[pa.RecordBatch]] = defaultdict(list)
        self._bytes: dict[tuple[str, Any, Partition], int] = defaultdict(int)

    def process(self, block: Block, attempt: str, window: Any = beam.DoFn.WindowParam) -> Iterator[Any]:
        batch = block.to_arrow(self._layout.rows)
        partitions = defaultdict(list)
        texts = (map(partition_text, block.column(name)) for name in self._layout.partition_by)
        for index, *partition in zip(range(len(block)), *texts, strict=True):
            partitions[tuple(partition)].append(index)
        for values, indices in partitions.items():
            self._batches[attempt, window, values].append(part := batch.take(indices))
            self._bytes[attempt, window, values] += part.nbytes
        yield from self._spill(down_to=self._buffer_bytes)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        yield from self._spill(down_to=-1)

    def _spill(self, down_to: int) -> Iterator[WindowedValue]:
        """Writes the largest groups until the rest is small enough."""
        held = sum(self._bytes.values())
        for key in sorted(self._bytes, key=self._bytes.__getitem__, reverse=True):
            if held <= down_to:
                return
            held -= self._bytes.pop(key)
            attempt, window, partition = key
            staged = self._write(pa.Table.from_batches(self._batches.pop(key)), partition, attempt)
            yield WindowedValue(staged, window.max_timestamp(), [window])

    def _write(self, table: pa.Table, partition: Partition, attempt: str) -> Staged:
        values = dict(zip(self._layout.partition_by, partition, strict=True))
        table = table.drop_columns([name for name in values if name in table.column_names])
        table = table.cast(pa.schema(self._layout.table.field(name) for name in table.column_names))
        content = pa.BufferOutputStream()
        pq.write_table(table, content, compression="snappy", store_schema=False)
        data = content.getvalue().to_pybytes()
        name = f"part-{attempt}-{uuid.uuid4().hex}.snappy.parquet"
        path = "/".join([*(_folder(*pair) for pair in values.items()), name])
        with storage.create(f"{self._root}/{path}") as file:
            file.write(data)
        add_action = {
            "path": path,
            "size": len(data),
            "partition_values": values,
            "modification_time": time.time_ns() // 1_000_000,
            "data_change": True,
            "stats": file_stats(table),
        }
        return Staged(table.num_rows, add_action)


def partition_text(value: Any) -> str | None:
    # Delta's log cannot tell an empty text from null.
    if value is None or value == "":
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        if value.tzinfo is None:
            return value.isoformat(" ", "microseconds")
        return value.astimezone(datetime.UTC).isoformat("T", "microseconds").replace("+00:00", "Z")
    return str(value)


def _folder(column: str, text: str | None) -> str:
    """Readers take partition values from the log, so a name may be cut to suit the file system."""
    value = "__HIVE_DEFAULT_PARTITION__" if text is None else quote(text, safe="")
    return f"{quote(column, safe='')}={value}"[:_FOLDER_NAME_CHARS]


def files_of(root: str, attempt: str) -> list[str]:
    """Every file that the attempt wrote, committed or not."""
    return [file.path for file in storage.files_under(root, named=f"part-{attempt}-")]


def delete_files(root: str, paths: list[str]) -> None:
    """Deletes the files, and the local folders that only they were in."""
    storage.remove(*paths)
    for path in paths if storage.is_local(root) else ():
        with contextlib.suppress(OSError):
            for folder in Path(path).parents:
                if folder.is_relative_to(root):
                    folder.rmdir()
