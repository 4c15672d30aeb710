"""The files that make replies durable while a job runs. docs/resume.md describes the format."""

import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from beam_llm.core import progress, storage
from beam_llm.core.storage import File
from beam_llm.inference.checkpoint_entry import entry_columns

RANGES_A_FILE = 32
"""A file's name lists its ranges, and must fit in 255 bytes."""
_FILE_BYTES = 4 << 20
_GROUP_FILES = 512
_MIN_FILES_TO_COMPACT = 16
_READ_THREADS = 16
_RANGES_IN_NAME = re.compile(r"\.([\d-]+)\.parquet$")


class FileGroup(NamedTuple):
    """Files that one worker reads together."""

    paths: list[str]
    newest: float
    """When the newest file of their listing was written. A file that replaces one of them is no older."""
    compacts: bool = False


@dataclass(frozen=True)
class Checkpoint:
    root: str
    attempt: str
    """Names this launch's folder, so that a retry finds what it stored without reading all."""
    compacts: bool = True
    """False if it is only to be read, or is removed once the job succeeds."""
    only_attempts: tuple[str, ...] = ()
    """If given, only these launches' answers are reused. `retry_errors` must not get the failed ones back."""

    @property
    def answers(self) -> str:
        return f"{self.root}/v1/answers"

    def has_answers(self) -> bool:
        return any(map(storage.has_files, self._folders()))

    def _folders(self) -> list[str]:
        return [f"{self.answers}/{attempt}" for attempt in self.only_attempts] or [self.answers]

    def earlier_files(self) -> list[FileGroup]:
        """Those of other launches. If there are many small ones, reading them also compacts them."""
        files = [
            f for folder in self._folders() for f in _list(folder) if self._attempt_of(f) != self.attempt
        ]
        newest = max((file.modified for file in files), default=0.0)
        small = [file for file in files if file.size < _FILE_BYTES // 2]
        if self.compacts and len(small) >= _MIN_FILES_TO_COMPACT:
            running = self._unfinished_attempts()
            small = [file for file in small if self._attempt_of(file) not in running]
        else:
            small = []
        return [
            *(FileGroup(paths, newest, compacts=len(paths) > 1) for paths in _group(small)),
            *(FileGroup(paths, newest) for paths in _group(sorted({*files} - {*small}))),
        ]

    def own_files(self) -> dict[int, FileGroup]:
        """For each range, the files in which this launch has stored some of its replies."""
        files = _list(f"{self.answers}/{self.attempt}")
        newest = max((file.modified for file in files), default=0.0)
        found: dict[int, FileGroup] = defaultdict(lambda: FileGroup([], newest))
        for file in files:
            for number in _ranges(file.path):
                found[number].paths.append(file.path)
        return dict(found)

    def read(self, group: FileGroup) -> list[pa.Table]:
        """A damaged file is left out, so its requests are sent again."""
        tables, is_whole = _read_all(group.paths)
        if not is_whole:  # Some have been merged since they were listed, or removed after a success.
            since = [file.path for file in _list(self.answers) if file.modified >= group.newest]
            return list((tables | _read_all(since)[0]).values())
        if group.compacts:
            try:
                _replace(tables, f"{self.answers}/compacted/0", ())
            except Exception as error:  # Each file system has errors of its own.
                progress.warn(f"Could not compact the checkpoint {self.root} ({error})")
        return list(tables.values())

    def write(self, writer: str, ranges: Collection[int], table: pa.Table) -> None:
        if storage.is_local(self.root) and not storage.exists(self.root):
            storage.make_private_folder(self.root)
        _write(f"{self.answers}/{self.attempt}/{writer}", ranges, table)

    def merge(self, writer: str) -> None:
        """Replaces one writer's small files by larger ones."""
        folder = f"{self.answers}/{self.attempt}/{writer}"
        small = [file for file in _list(folder) if file.size < _FILE_BYTES // 2]
        for paths in _group(sorted(small, key=lambda file: file.modified), by_ranges=True):
            if len(paths) > 1:
                _replace(_read_all(paths)[0], folder, set().union(*map(_ranges, paths)))

    def remove(self, attempts: Iterable[str]) -> None:
        """Removes these launches' answers. Other jobs may share the folder."""
        for attempt in attempts:
            storage.remove_folder(f"{self.answers}/{attempt}")
        _remove_if_empty([self.answers])

    def _attempt_of(self, file: File) -> str:
        return file.path.removeprefix(f"{self.answers}/").partition("/")[0]

    def _unfinished_attempts(self) -> set[str]:
        """The last launch of each run that has a record. It may be running, and need its files to retry."""
        attempts = set()
        for record in storage.files_under(f"{self.root}/v1/runs"):
            with suppress(Exception):  # Its run has just ended, or it is damaged.
                attempts.add(json.loads(storage.read(record.path))["attempts"][-1])
        return attempts


def _list(folder: str) -> list[File]:
    return [file for file in storage.files_under(folder) if file.path.endswith(".parquet")]


def _ranges(path: str) -> set[int]:
    return set(map(int, found[1].split("-"))) if (found := _RANGES_IN_NAME.search(path)) else set()


def _group(files: Iterable[File], *, by_ranges: bool = False) -> Iterator[list[str]]:
    """Runs of files that together are no more than one large file."""
    paths: list[str] = []
    size, ranges = 0, set[int]()
    for file in files:
        own = _ranges(file.path) if by_ranges else set()
        if paths and (
            size + file.size > _FILE_BYTES or len(ranges | own) > RANGES_A_FILE or len(paths) == _GROUP_FILES
        ):
            yield paths
            paths, size, ranges = [], 0, set()
        paths.append(file.path)
        size, ranges = size + file.size, ranges | own
    if paths:
        yield paths


def _read_all(paths: Sequence[str]) -> tuple[dict[str, pa.Table], bool]:
    """The tables of the files that are not damaged, and whether every file was still there."""
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        contents = dict(zip(paths, pool.map(_read_if_there, paths), strict=True))
    tables = {}
    for path, data in contents.items():
        try:
            if data is not None:
                file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
                tables[path] = entry_columns(file.read(use_threads=False))
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            progress.warn(f"Skipped the damaged checkpoint file {path} ({str(error).strip()})")
    return tables, None not in contents.values()


def _read_if_there(path: str) -> bytes | None:
    try:
        return storage.read(path)
    except Exception:  # Each file system has errors of its own.
        if storage.exists(path):
            raise
        return None


def _write(folder: str, ranges: Collection[int], table: pa.Table) -> None:
    data = pa.BufferOutputStream()
    pq.write_table(table, data, compression="zstd", write_statistics=False, write_page_checksum=True)
    name = ".".join(filter(None, [uuid.uuid4().hex[:16], "-".join(map(str, sorted(ranges))), "parquet"]))
    storage.write(f"{folder}/{name}", data.getvalue().to_pybytes())


def _replace(tables: dict[str, pa.Table], folder: str, ranges: Collection[int]) -> None:
    """Writes before it removes. A crash between the two leaves entries twice, until the next merge."""
    by_schema = defaultdict(list)
    for table in tables.values():
        by_schema[table.schema].append(table)
    for alike in by_schema.values():
        table = pa.concat_tables(alike)
        keys = [name for name in table.column_names if name != "value"]
        numbered = table.select(keys).append_column("row", pa.arange(0, len(table)))
        first = numbered.group_by(keys, use_threads=False).aggregate([("row", "min")])["row_min"]
        _write(folder, ranges, table.take(first))
    storage.remove(*tables)
    groups = {os.path.dirname(path) for path in tables}
    _remove_if_empty([*groups, *map(os.path.dirname, groups)])


def _remove_if_empty(folders: Iterable[str]) -> None:
    for folder in filter(storage.is_local, folders):
        with suppress(OSError):
            os.rmdir(folder)
