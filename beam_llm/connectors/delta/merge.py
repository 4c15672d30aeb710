"""Merges by copy-on-write: only the data files that have a replaced row are written anew."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from apache_beam.transforms.window import GlobalWindow

from beam_llm.connectors.base import Staged, Write
from beam_llm.connectors.delta.layout import Layout
from beam_llm.connectors.delta.writer import WriteFiles, partition_text
from beam_llm.connectors.files.parquet import inspect, read_batches
from beam_llm.connectors.merge import ArrowMerger, as_block, conform
from beam_llm.core import storage
from beam_llm.core.errors import JobError
from beam_llm.core.storage import File

if TYPE_CHECKING:
    from deltalake import DeltaTable

_REMOTE_THREADS = 16


class _DataFile(NamedTuple):
    path: str
    """Within the table's folder."""
    size: int
    partition: dict[str, Any]


class FileMerge:
    """The log actions of one merge. What it read and wrote for one version of a table serves for the next."""

    def __init__(self, root: str, staged: Sequence[Staged], write: Write) -> None:
        assert write.merge
        self._root, self._write, self._merge = root, write, write.merge
        self._staged = [part.receipt for part in staged]
        self._has_keys: dict[str, bool] = {}
        self._written: tuple[Layout, list[_DataFile], list[dict[str, Any]]] | None = None

    def actions(self, table: "DeltaTable | None", layout: Layout) -> list[Any]:
        from deltalake.transaction import AddAction, RemoveAction

        if table is None and self._merge.only_errors:
            raise JobError(
                f"delta:{self._root} was deleted during the job, so it has no error rows to replace."
            )
        changed = [] if table is None or not self._staged else self._with_staged_keys(table, layout)
        if self._written is None or self._written[:2] != (layout, changed):
            self._written = layout, changed, self._rewrite(changed, layout)
        now = time.time_ns() // 1_000_000
        return [AddAction(**add) for add in self._written[2]] + [
            RemoveAction(path, True, now, size, {name: partition_text(v) for name, v in partition.items()})
            for path, size, partition in changed
        ]

    def _with_staged_keys(self, table: "DeltaTable", layout: Layout) -> list[_DataFile]:
        """Reads only the files' key columns."""
        schema = pa.schema(map(layout.table.field, self._merge.keys))
        staged = pa.Table.from_batches(self._read(map(_added, self._staged), schema), schema)

        def has_keys(file: _DataFile) -> bool:
            keys = pa.Table.from_batches(self._read([file], schema), schema)
            return keys.join(staged, schema.names, join_type="left semi", use_threads=False).num_rows > 0

        files = sorted(_files(table), key=lambda file: file.path)
        unread = [file for file in files if file.path not in self._has_keys]
        with ThreadPoolExecutor(1 if storage.is_local(self._root) else _REMOTE_THREADS) as pool:
            self._has_keys |= zip((file.path for file in unread), pool.map(has_keys, unread), strict=True)
        return [file for file in files if self._has_keys[file.path]]

    def _rewrite(self, changed: list[_DataFile], layout: Layout) -> list[dict[str, Any]]:
        """The add actions. A staged file that takes nothing from a stored row is added as it is."""
        schema = layout.table
        few = pa.schema(field for field in schema if field.name in self._merge.columns)
        staged = self._read(map(_added, self._staged), few) if changed else ()
        merger = ArrowMerger(self._merge, self._write.schema.names, schema, staged)
        adds = []

        def combined() -> Iterator[pa.RecordBatch]:
            for add in self._staged:
                rows = itertools.chain.from_iterable(map(merger.values, self._read([_added(add)], few)))
                if (merger.rows.held or self._merge.only_errors) and any(map(merger.rows.needs_stored, rows)):
                    yield from map(merger.combined, self._read([_added(add)], schema))
                else:
                    adds.append(add)

        writer = WriteFiles(self._root, Layout(schema, schema, layout.partition_by))
        writer.start_bundle()
        for batch in itertools.chain(map(merger.remaining, self._read(changed, schema)), combined()):
            written = writer.process(as_block(batch), self._write.attempt, GlobalWindow())
            adds += [file.value.receipt for file in written]
        return adds + [file.value.receipt for file in writer.finish_bundle()]

    def _read(self, files: Iterable[_DataFile], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        # Delta ignores case, and a file lacks the columns that were added after it.
        names = {name.lower(): name for name in schema.names}
        for file in files:
            stored, footer = inspect(File(path := f"{self._root}/{file.path}", file.size, 0))
            present = [name for name in stored.names if name.lower() in names]
            for batch in read_batches(path, footer, columns=present or stored.names[:1]):
                columns = {names[name.lower()]: batch[name] for name in present}
                columns |= {name: pa.repeat(value, len(batch)) for name, value in file.partition.items()}
                yield conform(columns, len(batch), schema)


def _added(add: dict[str, Any]) -> _DataFile:
    return _DataFile(add["path"], add["size"], add["partition_values"])


def _files(table: "DeltaTable") -> Iterator[_DataFile]:
    adds = pa.table(table.get_add_actions())
    wanted = [name for name in ("path", "size_bytes", "partition") if name in adds.column_names]
    for add in adds.select(wanted).to_pylist():
        yield _DataFile(unquote(add["path"]), add["size_bytes"], add.get("partition") or {})
