"""Files as a job's output."""

import contextlib
import gzip
import hashlib
import io
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, cast

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.windowed_value import WindowedValue

from beam_llm.connectors.base import Sink, Staged, Write
from beam_llm.connectors.files.formats import format_of, is_gzip
from beam_llm.connectors.files.ledger import Ledger
from beam_llm.connectors.files.writers import UNESCAPED_WRITERS, WRITERS, Writer
from beam_llm.core import storage
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, JobError
from beam_llm.core.storage import File, make_private_folder


class FileSink(Sink):
    """Writes `out.jsonl` as that one file, and `out-*.jsonl` as one shard for each bundle.

    Workers write whole files into a hidden folder beside the output. The commit renames them, after
    joining them if there is to be one file.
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
            raise ConfigurationError("partition_by would do nothing for files. Write to delta:PATH instead.")
        if write.operation == "append" and self._format == "json" and not self._sharded:
            raise ConfigurationError(f"cannot append to the JSON array {self.name}. Write .jsonl instead.")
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

    def version(self) -> str:
        return hashlib.sha256(ascii(self._existing()).encode()).hexdigest()

    def has_rows(self) -> bool:
        with storage.explained(f"read {self.name}"):
            try:
                return any(map(self._writer.has_rows, self._existing()))
            except ConfigurationError:
                # Whatever it holds would be lost.
                return True

    def is_committed(self, write: Write) -> bool:
        with storage.explained(f"read {self.name}"):
            return bool(self._existing()) and self._ledger(write).is_confirmed(write.token)

    def replaces(self, place: str) -> bool:
        return bool(self._ours.fullmatch(place))

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        return self._writer.fit(values, write.schema)

    def stage(self, write: Write) -> beam.PTransform:
        return beam.ParDo(_StageBundle(self._staging(write), self._writer, write.schema, self._zipped))

    def commit(self, staged: Sequence[Staged], write: Write) -> None:
        parts: list[File] = sorted(item.receipt for item in staged)
        with storage.locked(self._folder or "/"):
            ledger = self._ledger(write)
            ledger.recover(sharded=self._sharded)
            existing = self._existing()
            if not existing:
                ledger.forget()
            if write.token in ledger:
                return
            if write.operation == "append":
                self._append(parts, existing, ledger, write)
                return
            self._overwrite(parts, existing, write)
            if write.token != write.attempt:  # Only a name that the user chose can come again.
                ledger.begin(write.token, {})

    def clean_up(self, write: Write) -> None:
        storage.remove_folder(self._staging(write))

    def _overwrite(self, parts: list[File], existing: list[File], write: Write) -> None:
        # A repeated commit may find its parts cleaned up, and an output that is newer than they were.
        gone = parts and not self._sharded and not any(storage.stat(part.path) for part in parts)
        if gone and existing and existing[0].modified >= max(part.modified for part in parts):
            return
        moves = self._prepare(parts, write)
        self._publish(moves)
        for file in existing:
            if file.path not in moves:
                storage.remove(file.path)

    def _append(self, parts: list[File], existing: list[File], ledger: Ledger, write: Write) -> None:
        self._check_append(write)
        if existing and not parts:
            moves = {}
        else:
            earlier = [] if self._sharded else [file for file in existing if file.size]
            moves = self._prepare(earlier + parts, write)
        if not self._sharded and self._existing() != existing:
            raise JobError(f"another job wrote {self.name} during this commit. Run this one again.")
        ledger.begin(write.token, {target.rpartition("/")[2]: file.size for target, file in moves.items()})
        try:
            self._publish(moves)
        except Exception:
            ledger.recover(sharded=self._sharded)
            raise
        ledger.finish()

    def _prepare(self, parts: list[File], write: Write) -> dict[str, File]:
        """Finished files in the staging folder, by the path that each is to have."""
        if not self._sharded:
            is_whole = len(parts) == 1 and _still_there(parts[0])
            return {self._path: parts[0] if is_whole else self._join(parts, write)}
        run = hashlib.sha256(write.attempt.encode()).hexdigest()[:12]
        return {
            f"{self._folder}/{self._prefix}{run}-{number:05}{self._suffix}": part
            for number, part in enumerate(parts or [self._join([], write)])
        }

    def _join(self, parts: list[File], write: Write) -> File:
        path = f"{self._staging(write)}/joined"
        with _writing(path, self._writer, write.schema, self._zipped) as writer:
            for part in parts:
                writer.copy(_still_there(part))
        return cast(File, storage.stat(path))

    def _publish(self, moves: dict[str, File]) -> None:
        """Moves the files into place. If a shard fails, puts back the ones before it."""
        if not self._sharded:
            for target, file in moves.items():
                storage.publish({target: file.path})
            return
        there = {file.path for file in self._existing()}
        moved = []
        try:
            for target, file in moves.items():
                if target not in there:
                    storage.publish({target: _still_there(file)})
                    moved.append(target)
        except Exception:
            for target in moved:
                storage.publish({moves[target].path: target})
                storage.remove(target)
            raise

    def _existing(self) -> list[File]:
        if not self._sharded:
            return [file] if (file := storage.stat(self._path)) else []
        found = storage.starting_with(f"{self._folder}/{self._prefix}")
        return [file for file in found if self.replaces(file.path)]

    def _ledger(self, write: Write) -> Ledger:
        return Ledger(f"{self._hidden}.commits", f"{self._staging(write)}/ledger")

    def _staging(self, write: Write) -> str:
        return f"{self._hidden}.staging-{write.attempt}"

    def _check_append(self, write: Write) -> None:
        for file in self._existing()[:1]:
            if file.size:
                self._writer.check_append(file, write.schema)

    def _check_writable(self, write: Write) -> None:
        if not storage.is_local(self._path):
            with storage.create(f"{self._staging(write)}/probe") as stream:
                stream.write(b"\n")
            self.clean_up(write)
            return
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise ConfigurationError(f"{self.name} is a folder or a device. Give the name of a file.")
        nearest = self._path
        while not os.path.exists(nearest := os.path.dirname(nearest)):
            pass
        if os.path.exists(self._path) and not os.access(self._path, os.W_OK):
            raise PermissionError("the file is read-only")
        # In the nearest folder that exists, so that a job which fails later has made no folders.
        probe = os.path.join(nearest, os.path.basename(self._staging(write)) + ".probe")
        os.mkdir(probe)
        os.rmdir(probe)


class _StageBundle(beam.DoFn):
    """Writes each bundle to a file of its own. That of a failed bundle is never named in a receipt."""

    def __init__(self, folder: str, writer: type[Writer], schema: pa.Schema, zipped: bool) -> None:
        self._folder, self._format = folder, (writer, schema, zipped)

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
def _writing(path: str, kind: type[Writer], schema: pa.Schema, zipped: bool) -> Iterator[Writer]:
    # The folder keeps others out, so that the file can have the mode that it needs once it is renamed.
    make_private_folder(path.rpartition("/")[0])
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(storage.create(path))
        if zipped:
            stream = cast(BinaryIO, stack.enter_context(gzip.GzipFile("", "wb", 6, stream, mtime=0)))
        yield stack.enter_context(contextlib.closing(kind(stream, schema)))


def _still_there(part: File) -> str:
    if not storage.stat(part.path):
        raise JobError(f"{part.path} was removed before the commit. Run the job again.")
    return part.path


def _output_format(path: str) -> str:
    format_ = format_of(path)
    if format_ == "txt":
        raise ConfigurationError(
            f"{path}: plain text cannot hold a row's columns or its error. Write .jsonl or .csv instead."
        )
    if format_ is None or (format_ == "parquet" and is_gzip(path)):
        raise ConfigurationError(
            f"the name of {path} does not tell a format. End it in .jsonl, .json, .csv or .tsv, each with or "
            "without .gz, or in .parquet. For a Delta table, write delta:PATH."
        )
    return format_
