"""Parquet in Hive folders, such as `out/lang=en/part-5f1c09a2b7e4-00000.parquet`, as a job's output."""

import contextlib
import dataclasses
import os
import re
import uuid
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.connectors.base import Staged, Write
from beam_llm.connectors.delta.layout import Layout
from beam_llm.connectors.delta.writer import Partition, WriteFiles
from beam_llm.connectors.files.partitions import folder_keys, folder_name
from beam_llm.connectors.files.sink import FileSink
from beam_llm.core import storage
from beam_llm.core.arrow import is_text
from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.storage import File

_NAME_BYTES = 255
_KINDS = (is_text, pa.types.is_integer, pa.types.is_boolean, pa.types.is_date32)


class PartitionedSink(FileSink):
    """Shards that are spread over folders. `path` is the top folder, or `FOLDER/NAME-*.parquet`."""

    holds_any_arrow_value = False  # A text may be too long for a folder's name.

    def __init__(self, path: str, partition_by: Sequence[str]) -> None:
        self._owns_folder = "*" not in path
        super().__init__(f"{path.rstrip('/')}/part-*.parquet" if self._owns_folder else path)
        self.name = path
        self._null_folder = _folders(partition_by, [None] * len(partition_by))
        folder = re.escape(f"{self._folder}/")
        self._ours = re.compile(f"{folder}(?:[^/.][^/]*=[^/]*/)+{self._ours.pattern.removeprefix(folder)}")

    def identity(self) -> str:
        return f"{self._folder}/**/{self._prefix}*{self._suffix}"

    def check(self, write: Write) -> None:
        if write.operation not in ("overwrite", "append"):
            raise ConfigurationError(
                f"cannot {write.operation} into partitioned Parquet. Write to delta:PATH."
            )
        _check_columns(write, self.name)
        with storage.explained(f"read {self.name}"):
            others = storage.match(self._folder) if self._owns_folder else []
            if other := next((file for file in others if not self.replaces(file.path)), None):
                raise ConfigurationError(
                    f"{self.name} holds {other.path}, which readers would take for a part of the table. "
                    "Choose an empty folder."
                )
            for file in self._existing()[:1] if write.operation == "append" else ():
                if (keys := tuple(folder_keys(file.path.removeprefix(self._folder)))) != write.partition_by:
                    raise ConfigurationError(
                        f"cannot append to {self.name}: it is partitioned by {', '.join(keys)}. "
                        "Give those as partition_by, or overwrite it."
                    )
        super().check(_stored(write))

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        reasons = super().fit(values, write)
        for name in write.partition_by:
            if (
                isinstance(text := values.get(name), str)
                and len(folder_name(name, text).encode()) > _NAME_BYTES
            ):
                values[name], reasons[name] = None, f"its folder's name would be over {_NAME_BYTES} bytes"
        return reasons

    def stage(self, write: Write) -> beam.PTransform:
        layout = Layout(write.schema, write.schema, write.partition_by)
        return beam.ParDo(_StagePartitions(self._staging(write), layout), write.attempt)

    def commit(self, staged: Sequence[Staged], write: Write) -> None:
        super().commit(staged, _stored(write))

    def clean_up(self, write: Write) -> None:
        """Also removes the local partition folders that are left empty."""
        super().clean_up(write)
        if os.path.isdir(self._folder):
            with storage.locked(f"{self._hidden}.lock"):
                _remove_empty_partitions(self._folder)

    def _folder_of(self, part: File, write: Write) -> str:
        """An output with no rows is one empty file, which must be as deep as any that an append adds."""
        staged_in = part.path.removeprefix(self._staging(write)).rpartition("/")[0]
        return self._folder + (staged_in or self._null_folder)

    def _existing(self) -> list[File]:
        return [file for file in storage.files_under(self._folder, self._prefix) if self.replaces(file.path)]


class _StagePartitions(WriteFiles):
    """Gathers rows by partition as for a Delta table."""

    def _write(self, table: pa.Table, partition: Partition, attempt: str) -> Staged:
        storage.make_private_folder(self._root)
        path = f"{self._root}{_folders(self._layout.partition_by, partition)}/{uuid.uuid4().hex}"
        with storage.create(path) as stream:
            pq.write_table(table.drop_columns(list(self._layout.partition_by)), stream, compression="zstd")
        return Staged(table.num_rows, storage.stat(path))


def _folders(names: Sequence[str], texts: Sequence[str | None]) -> str:
    return "".join(f"/{folder_name(name, text)}" for name, text in zip(names, texts, strict=True))


def _stored(write: Write) -> Write:
    """The write as the files see it. BigQuery refuses a column that is both in them and in their folders."""
    schema = pa.schema(field for field in write.schema if field.name not in write.partition_by)
    return dataclasses.replace(write, schema=schema, partition_by=())


def _check_columns(write: Write, output: str) -> None:
    columns = write.schema.names
    for name in write.partition_by:
        if name not in columns:
            raise ConfigurationError(
                f'partition_by: the rows have no column "{name}".{did_you_mean(name, columns)} '
                f"(columns: {', '.join(columns)})"
            )
        if not re.fullmatch(r"[^\W_][\w .-]{0,50}", name):
            raise ConfigurationError(
                f'partition_by: readers would skip or misread a folder named for "{name}". Rename the '
                "column: start with a letter or digit, and use no punctuation but _, . and -."
            )
        type_ = write.schema.field(name).type
        if not any(
            is_kind(type_.value_type if pa.types.is_dictionary(type_) else type_) for is_kind in _KINDS
        ):
            raise ConfigurationError(
                f'cannot partition {output} by "{name}" ({type_}). '
                "For Parquet, partition_by takes string, integer, boolean and date columns."
            )
    if len(set(write.partition_by)) < len(write.partition_by):
        raise ConfigurationError("partition_by names a column twice. Name each once.")


def _remove_empty_partitions(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        if "=" in entry.name and not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
            _remove_empty_partitions(entry.path)
            with contextlib.suppress(OSError):
                os.rmdir(entry.path)
