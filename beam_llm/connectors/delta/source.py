"""Reads one version of a table, a file at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from beam_llm.connectors.base import Source
from beam_llm.connectors.delta.table import (
    TablePath,
    arrow_schema,
    column_mapping,
    open_table,
    table_root,
    unreadable_features,
)
from beam_llm.connectors.files.parquet import count_rows, inspect, read_batches
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, JobError, did_you_mean
from beam_llm.core.storage import File


@dataclass
class _DataFile:
    file: File
    partition: dict[str, Any]
    keep: pa.BooleanArray | None
    """From the deletion vector. It may end early, and rows past its end are kept."""
    take: int | None = None


class DeltaSource(Source):
    """The table as it is now, or at `version`. Later commits do not change what is read."""

    def __init__(
        self, path: TablePath, *, version: int | None = None, columns: Sequence[str] | None = None
    ) -> None:
        self.root = table_root(path)
        self.name = f"delta:{self.root}"
        if version is not None and version < 0:
            raise ConfigurationError(f"version {version} is negative. Leave it out to read the latest.")
        table = open_table(self.root, version)
        if table is None:
            raise ConfigurationError(f"there is no Delta table at {self.root}: it has no _delta_log folder.")
        if features := unreadable_features(table):
            raise ConfigurationError(
                f"{self.name} uses {', '.join(features)}, which this reader does not support. "
                "Copy it to a table that does not."
            )
        fields = self._choose(arrow_schema(table), columns)
        mapped = column_mapping(table) == "name"
        self._version, self._id = table.version(), table.metadata().id
        self.schema = pa.schema(_plain(field, physical=False) for field in fields)
        self._stored = pa.schema(_plain(field, physical=mapped) for field in fields)

    def _choose(self, schema: pa.Schema, columns: Sequence[str] | None) -> list[pa.Field]:
        if columns is None:
            return list(schema)
        if isinstance(columns, str) or not columns:
            raise ConfigurationError("columns takes a list of names. Leave it out to read them all.")
        for name in columns:
            if name not in schema.names:
                raise ConfigurationError(
                    f'column "{name}" is not in {self.name}.{did_you_mean(name, schema.names)} '
                    f"(columns: {', '.join(schema.names)})"
                )
        return [schema.field(name) for name in dict.fromkeys(columns)]

    def version(self) -> str:
        return f"{self._id} {self._version}"

    def places(self) -> Sequence[str]:
        return [self.root]

    def estimate_rows(self, row_bytes: float) -> int | None:
        table = open_table(self.root, self._version)
        return None if table is None else table.count()

    def splits(self, limit: int | None) -> Iterator[_DataFile]:
        """The files to read, oldest first, so that an append does not change what `limit` picks."""
        table = open_table(self.root, self._version)
        if table is None:
            raise JobError(f"{self.name} was deleted after the job started.")
        actions = pa.table(table.get_add_actions())
        wanted = {"path", "size_bytes", "modification_time", "num_records", "partition", "deletion_vector"}
        adds = actions.select([name for name in actions.column_names if name in wanted]).to_pylist()
        masks = {}
        if any(add.get("deletion_vector") for add in adds):
            for uri, mask in zip(*pa.table(table.deletion_vectors()).columns, strict=True):
                masks[self._resolve(uri.as_py())] = pa.concat_arrays([mask.values])
        for add in sorted(adds, key=lambda add: (add["modification_time"], add["path"])):
            path = self._resolve(add["path"])
            file = _DataFile(
                File(path, add["size_bytes"], add["modification_time"] / 1000),
                add.get("partition") or {},
                masks[path] if add.get("deletion_vector") else None,
            )
            if limit is not None:
                if limit <= 0:
                    return
                file.take = limit
                limit -= _live_rows(file, add["num_records"])
            yield file

    def _resolve(self, uri: str) -> str:
        """The log's paths are URIs: relative to the table, or absolute in a shallow clone."""
        path = unquote(uri)
        if path.startswith(("file:", "/")):
            return "/" + path.removeprefix("file:").lstrip("/")
        return path if "://" in path else f"{self.root}/{path}"

    def read_split(self, split: _DataFile) -> Iterator[Block]:
        left = split.take
        for block in self._blocks(split):
            if left is not None and left <= len(block):
                yield block.take(range(left))
                return
            left = None if left is None else left - len(block)
            yield block

    def _blocks(self, file: _DataFile) -> Iterator[Block]:
        path, (schema, footer) = file.file.path, inspect(file.file)
        # Delta ignores case, and a file lacks the columns that were added after it.
        in_file = {name.lower(): name for name in schema.names}
        present = {
            field.name: (in_file[stored.name.lower()], stored.type)
            for stored, field in zip(self._stored, self.schema, strict=True)
            if stored.name.lower() in in_file and field.name not in file.partition
        }

        def column(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
            if field.name not in present:
                return pa.array([file.partition.get(field.name)] * batch.num_rows, field.type)
            name, stored = present[field.name]
            return batch[name].cast(stored).view(field.type)

        start = 0
        for batch in read_batches(path, footer, columns=[name for name, _ in present.values()]):
            whole = pa.record_batch({field.name: column(batch, field) for field in self.schema})
            for block in Block.from_arrow(whole, path, start):
                keep = [] if file.keep is None else file.keep[start : start + len(block)].to_pylist()
                start += len(block)
                live = list(
                    itertools.compress(range(len(block)), itertools.chain(keep, itertools.repeat(True)))
                )
                if live:
                    yield block if len(live) == len(block) else block.take(live)


def _plain(field: pa.Field, physical: bool) -> pa.Field:
    """The field without Delta's metadata, under its own name or the one that files know it by."""
    type_ = field.type
    if pa.types.is_struct(type_):
        type_ = pa.struct([_plain(member, physical) for member in type_])
    elif pa.types.is_map(type_):
        type_ = pa.map_(_plain(type_.key_field, physical), _plain(type_.item_field, physical))
    elif pa.types.is_list(type_):
        type_ = pa.list_(_plain(type_.value_field, physical))
    stored_name = (field.metadata or {}).get(b"delta.columnMapping.physicalName")
    return pa.field(stored_name.decode() if physical and stored_name else field.name, type_, field.nullable)


def _live_rows(file: _DataFile, rows: int | None) -> int:
    if rows is None:
        rows = count_rows(inspect(file.file)[1])
    return rows - (0 if file.keep is None else pc.sum(pc.invert(file.keep), min_count=0).as_py())
