"""Files as a job's output."""

import contextlib
import gzip
import hashlib
import io
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, cast

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.windowed_value import WindowedValue

from beam_llm.connectors.base import Sink, Staged, StoredRows, Write
from beam_llm.connectors.files.formats import format_of, is_gzip
from beam_llm.connectors.files.ledger import Ledger
from beam_llm.connectors.files.merge import check_merge, stored_rows, write_merged
from beam_llm.connectors.files.writers import (
    UNESCAPED_WRITERS,
    WRITERS,
    Frame,
    ParquetWriter,
    Writer,
    last_byte,
)
from beam_llm.core import storage
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, JobError
from beam_llm.core.storage import File


class FileSink(Sink):
    """Writes `out.jsonl` as that one file, and `out-*.jsonl` as one shard for each bundle.

    Workers write files into a hidden folder beside the output. The commit renames them, after
    joining them if there is to be one file. Parts of one text file are only rows, without a header.
    """

    def __init__(self, path: str, *, escape_formulas: bool = True) -> None:
        self.name = path
        absolute = storage.table_path(path)
        # Writing through a link replaces the file that it points to, not the link.
        self._path = storage.canonical(absolute)
        self._folder, _, name = self._path.rpartition("/")
        self._format = _output_format(absolute)
        writers = WRITERS if escape_formulas else {**WRITERS, **UNESCAPED_WRITERS}
        self._writer, self._zipped = writers[self._format], is_gzip(absolute)
        if name.count("*") > 1 or "*" in self._folder:
            raise ConfigurationError(f"{path}: an output takes one *, in its file name, as in out-*.jsonl.")
        self._prefix, star, self._suffix = name.partition("*")
        self._sharded = bool(star)
        self._hidden = f"{self._folder}/.{name.replace('*', '@')}"
        self._ours = re.compile(
            re.escape(f"{self._folder}/{self._prefix}")
            + (r"[0-9a-f]{12}-[0-9]{5,}" if star else "")
            + re.escape(self._suffix)
        )

    def identity(self) -> str:
        return self._path

    def check(self, write: Write) -> None:
        if write.partition_by:
            raise ConfigurationError(
                f"partition_by would do nothing for {self.name}. Write Parquet to a folder, or delta:PATH."
            )
        if write.operation == "append" and self._format == "json" and not self._sharded:
            raise ConfigurationError(f"cannot append to the JSON array {self.name}. Write .jsonl instead.")
        if write.merge and self._sharded:
            raise ConfigurationError(
                f"cannot replace rows in the shards {self.name} all at once. Write one file, or delta:PATH."
            )
        try:
            self._writer(io.BytesIO(), write.schema).close()
        except pa.ArrowException as error:
            raise ConfigurationError(
                f"{self.name} cannot hold every column ({error}). Leave that one out with keep_columns."
            ) from None
        with storage.explained(f"write {self.name}"):
            self._check_writable(write)
            if write.operation == "append":
                self._check_append(write)
            for file in self._existing() if write.merge else ():
                check_merge(file, self._writer, write.schema)

    def version(self) -> str:
        return hashlib.sha256(ascii(self._existing()).encode()).hexdigest()

    def has_rows(self) -> bool:
        with storage.explained(f"read {self.name}"):
            try:
                return any(map(self._writer.has_rows, self._existing()))
            except ConfigurationError:
                # Whatever it holds would be lost.
                return True

    def stored(self, columns: Sequence[str]) -> StoredRows | None:
        with storage.explained(f"read {self.name}"):
            return stored_rows(self._existing(), self._writer, columns)

    def is_committed(self, write: Write) -> bool:
        with storage.explained(f"read {self.name}"):
            return bool(self._existing()) and self._ledger(write).is_confirmed(write.token)

    def replaces(self, place: str) -> bool:
        return bool(self._ours.fullmatch(place))

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        return self._writer.fit(values, write.schema)

    def stage(self, write: Write) -> beam.PTransform:
        frame = self._writer.frame(write.schema) if self._sharded else Frame()
        return beam.ParDo(_StageBundle(self._staging(write), self._writer, write.schema, self._zipped, frame))

    def commit(self, staged: Sequence[Staged], write: Write) -> None:
        if write.is_idle(staged) and self._existing():
            return
        parts: list[File] = sorted(item.receipt for item in staged)
        with storage.locked(f"{self._hidden}.lock") as confirm_lock:
            ledger = self._ledger(write, confirm_lock)
            ledger.recover(self._existing, sharded=self._sharded)
            existing = self._existing()
            if not existing:
                ledger.forget()
            if write.token in ledger:
                self.warn_committed(write)
                return
            if write.merge:
                self._merge(parts, next(iter(existing), None), ledger, write)
                return
            if write.operation == "append":
                self._append(parts, existing, ledger, write)
                return
            self._overwrite(parts, existing, ledger, write)
            if write.token != write.attempt:  # Only a name that the user chose can come again.
                ledger.begin(write.token, {})

    def clean_up(self, write: Write) -> None:
        storage.remove_folder(self._staging(write))

    def _overwrite(self, parts: list[File], existing: list[File], ledger: Ledger, write: Write) -> None:
        # A repeated commit may find its parts cleaned up, and an output that is newer than they were.
        gone = parts and not self._sharded and not storage.stat(parts[0].path)
        if gone and existing and existing[0].modified >= max(part.modified for part in parts):
            return
        moves = self._prepare(parts, write)
        if self._sharded:
            self._publish_shards(moves, ledger)
            storage.remove(*(file.path for file in existing if file.path not in moves))
        else:
            storage.publish({self._path: moves[self._path].path})

    def _merge(self, parts: list[File], old: File | None, ledger: Ledger, write: Write) -> None:
        staged, path = self._prepare(parts, write)[self._path], f"{self._staging(write)}/merged"
        merged = write_merged(old, staged, path, self._writer, self._zipped, write)
        if not storage.replace(self._path, merged, old):
            raise JobError(f"another job wrote {self.name} during this commit. Run this one again.")
        # Only now, since a merged file may have the old one's size. A merge that is repeated does no harm.
        ledger.begin(write.token, {})

    def _append(self, parts: list[File], existing: list[File], ledger: Ledger, write: Write) -> None:
        self._check_append(write)
        if existing and not parts:
            moves = {}
        else:
            moves = self._prepare(parts, write, next((file for file in existing if file.size), None))
        ledger.begin(write.token, {target.rpartition("/")[2]: file.size for target, file in moves.items()})
        try:
            if self._sharded:
                self._publish_shards(moves, ledger)
            elif moves and not storage.replace(self._path, moves[self._path], next(iter(existing), None)):
                raise JobError(f"another job wrote {self.name} during this commit. Run this one again.")
        except Exception:
            ledger.recover(self._existing, sharded=self._sharded)
            raise
        ledger.finish()

    def _prepare(self, parts: list[File], write: Write, earlier: File | None = None) -> dict[str, File]:
        """Finished files in the staging folder, by the path that each is to have."""
        if not self._sharded:
            self._require(parts)
            return {self._path: self._join(parts, write, earlier)}
        run = hashlib.sha256(write.attempt.encode()).hexdigest()[:12]
        moves = {
            f"{self._folder_of(part, write)}/{self._prefix}{run}-{number:05}{self._suffix}": part
            for number, part in enumerate(parts or [self._join([], write, None)])
        }
        there = {file.path for file in self._existing()}  # From an earlier try at this commit.
        self._require([part for target, part in moves.items() if target not in there])
        return moves

    def _folder_of(self, part: File, write: Write) -> str:
        return self._folder

    def _require(self, parts: list[File]) -> None:
        if not storage.all_exist([part.path for part in parts]):
            raise JobError(f"files staged for {self.name} were removed before the commit. Run the job again.")

    def _join(self, parts: list[File], write: Write, earlier: File | None) -> File:
        """One file with the rows of `earlier`, then those of the parts."""
        path, frame = f"{self._staging(write)}/joined", self._writer.frame(write.schema)
        if len(parts) == 1 and not earlier and not any(frame):
            return parts[0]
        if not parts or self._writer is ParquetWriter:
            with _writing(path, self._writer, write.schema, self._zipped, frame) as writer:
                for file in filter(None, [earlier, *parts]):
                    cast(ParquetWriter, writer).copy(file)
            return cast(File, storage.stat(path))

        def piece(name: str, text: bytes) -> list[str]:
            if text:
                storage.write(f"{path}-{name}", gzip.compress(text, mtime=0) if self._zipped else text)
            return [f"{path}-{name}"] if text else []

        if earlier and (last := last_byte(earlier)):
            sources = [earlier.path, *piece("head", b"" if last == b"\n" else b"\n")]
        else:
            sources = piece("head", frame.head)
        separator = piece("separator", frame.separator)
        sources += [each for part in parts for each in (*separator, part.path)][len(separator) :]
        storage.concatenate(sources + piece("tail", frame.tail), path)
        return cast(File, storage.stat(path))

    def _publish_shards(self, moves: dict[str, File], ledger: Ledger) -> None:
        """Moves the files into place. If one fails, puts back the others."""
        sources = {target: file.path for target, file in moves.items()}
        for file in self._existing():
            sources.pop(file.path, None)
        try:
            storage.publish(sources)
            ledger.confirm_lock()
        except Exception:
            moved = [file.path for file in self._existing() if file.path in sources]
            storage.publish({sources[target]: target for target in moved})
            storage.remove(*moved)
            raise

    def _existing(self) -> list[File]:
        if not self._sharded:
            return [file] if (file := storage.stat(self._path)) else []
        found = storage.starting_with(f"{self._folder}/{self._prefix}")
        return [file for file in found if self.replaces(file.path)]

    def _ledger(self, write: Write, confirm_lock: Callable[[], None] = lambda: None) -> Ledger:
        return Ledger(f"{self._hidden}.commits", f"{self._staging(write)}/ledger", confirm_lock)

    def _staging(self, write: Write) -> str:
        return f"{self._hidden}.staging-{write.attempt}"

    def _check_append(self, write: Write) -> None:
        for file in self._existing()[:1]:
            if file.size:
                self._writer.check_append(file, write.schema)

    def _check_writable(self, write: Write) -> None:
        if os.path.exists(self._path):
            if not os.path.isfile(self._path):
                raise ConfigurationError(f"{self.name} is a folder or a device. Give the name of a file.")
            if not os.access(self._path, os.W_OK):
                raise PermissionError("the file is read-only")
        storage.check_writable(f"{self._staging(write)}/probe")


class _StageBundle(beam.DoFn):
    """Writes each bundle to a file of its own. That of a failed bundle is never named in a receipt."""

    def __init__(
        self, folder: str, writer: type[Writer], schema: pa.Schema, zipped: bool, frame: Frame
    ) -> None:
        self._folder, self._format = folder, (writer, schema, zipped, frame)

    def start_bundle(self) -> None:
        self._path = f"{self._folder}/{uuid.uuid4().hex}"
        self._open = contextlib.ExitStack()
        self._rows = 0

    def process(self, block: Block) -> None:
        if not self._rows:
            self._writer = self._open.enter_context(_writing(self._path, *self._format))
        self._writer.write(block)
        self._rows += len(block)

    def finish_bundle(self) -> Iterator[WindowedValue]:
        self._open.close()
        if self._rows:
            yield GlobalWindows.windowed_value(Staged(self._rows, storage.stat(self._path)))


@contextlib.contextmanager
def _writing(
    path: str, kind: type[Writer], schema: pa.Schema, zipped: bool, frame: Frame
) -> Iterator[Writer]:
    # The folder keeps others out, so that the file can have the mode that it needs once it is renamed.
    storage.make_private_folder(path.rpartition("/")[0])
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(storage.create(path))
        if zipped:
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0)))
        stream.write(frame.head)
        with contextlib.closing(kind(stream, schema)) as writer:
            yield writer
        stream.write(frame.tail)


def _output_format(path: str) -> str:
    format_ = format_of(path)
    if format_ == "txt":
        raise ConfigurationError(
            f"{path}: plain text cannot hold a row's columns or its error. Write .jsonl or .csv instead."
        )
    ending = f".{format_}" + (".gz" if is_gzip(path) and format_ != "parquet" else "")
    if format_ not in WRITERS or not path.lower().replace(".ndjson", ".jsonl").endswith(ending):
        raise ConfigurationError(
            f"the name of {path} does not tell a format. End it in .jsonl, .json, .csv or .tsv, each with or "
            "without .gz, or in .parquet. For a Delta table, write delta:PATH, or uc://catalog.schema.table."
        )
    return str(format_)
