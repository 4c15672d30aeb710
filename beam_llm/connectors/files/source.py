"""Files as a job's input."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa

from beam_llm.connectors.base import Source
from beam_llm.connectors.files.csv_header import check_delimiter
from beam_llm.connectors.files.decoding import check_encoding
from beam_llm.connectors.files.documents import DocumentReader
from beam_llm.connectors.files.formats import format_of
from beam_llm.connectors.files.parquet import ParquetReader
from beam_llm.connectors.files.reader import Reader
from beam_llm.connectors.files.text import TextReader
from beam_llm.core import storage
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.storage import File

_OPTIONS = {
    "jsonl": ("input_schema", "encoding"),
    "json": ("input_schema", "encoding"),
    "csv": ("input_schema", "encoding", "csv_delimiter"),
    "tsv": ("input_schema", "encoding", "csv_delimiter"),
    "txt": ("encoding",),
    "documents": ("encoding",),
    "parquet": (),
}


class FileSource(Source):
    """The rows of a file, a glob or a folder.

    Args:
        wanted: The columns that the job refers to. They find the header under a title, and give their
            spelling to a header or key that differs from them only in case or spacing.
        text_column: The name of a plain text file's one column.
    """

    def __init__(
        self,
        pattern: str,
        *,
        input_format: str | None = None,
        schema: pa.Schema | None = None,
        csv_delimiter: str | None = None,
        encoding: str | None = None,
        wanted: Sequence[str] = (),
        text_column: str = "prompt",
    ) -> None:
        self.name = pattern
        self._pattern = storage.table_path(pattern)
        with storage.explained(f"read {pattern}"):
            self._files = _find(pattern)
            format_ = input_format or _common_format(self._files)
            _refuse_idle(format_, input_schema=schema, csv_delimiter=csv_delimiter, encoding=encoding)
            encoding = None if encoding is None else check_encoding(encoding)
            self._reader: Reader
            if format_ == "parquet":
                self._reader = ParquetReader(self._files)
            elif format_ == "documents":
                self._reader = DocumentReader(encoding)
            else:
                self._reader = TextReader(
                    self._files,
                    format_,
                    schema=schema,
                    delimiter=None if csv_delimiter is None else check_delimiter(csv_delimiter),
                    encoding=encoding,
                    wanted=wanted,
                    text_column=text_column,
                )
        self.schema = self._reader.schema

    def version(self) -> str:
        return hashlib.sha256(ascii(self._files).encode()).hexdigest()

    def splits(self, limit: int | None) -> Iterator[tuple[File, Any]]:
        return _cut(self._files, self._reader, limit)

    def read_split(self, split: tuple[File, Any]) -> Iterator[Block]:
        with _unchanged(split[0]):
            yield from self._reader.blocks(split[1])

    def _list_splits(self, limit: int | None) -> beam.PTransform:
        if limit is not None:  # It counts across files, so one worker goes through them in order.
            return super()._list_splits(limit)
        cut = beam.FlatMap(_cut, self._reader, None)
        return "Files" >> beam.Create([[file] for file in self._files]) | "Cut" >> cut

    def identity(self) -> str:
        return self._pattern

    def places(self) -> Sequence[str]:
        return [storage.canonical(file.path) for file in self._files]


def _cut(files: Sequence[File], reader: Reader, limit: int | None) -> Iterator[tuple[File, Any]]:
    """Pieces that hold the first `limit` rows of the files together."""
    for file in files:
        if limit == 0:
            return
        with _unchanged(file):
            for rows, piece in reader.cut(file, limit):
                limit = None if limit is None else limit - rows
                yield file, piece


@contextlib.contextmanager
def _unchanged(file: File) -> Iterator[None]:
    """Fails unless the file, once read, is as it was at launch. That also explains a failed read."""

    def check() -> None:
        if storage.stat(file.path) != file:
            raise ConfigurationError(
                f"{file.path} changed while it was read, so nothing was committed. "
                "Run the job again once the file is complete, or on a copy."
            )

    try:
        yield
    except Exception:
        check()
        raise
    check()


def _find(pattern: str) -> list[File]:
    path = storage.table_path(pattern)
    if files := storage.match(path):
        # Its folder also holds the files of rows that have been deleted.
        if (
            files[0].path != path
            and "*" not in path
            and storage.starting_with(f"{path.rstrip('/')}/_delta_log/0")
        ):
            raise ConfigurationError(f"{pattern} is a Delta table. Read it as delta:{pattern}.")
        return files
    folder, _, name = path.rpartition("/")
    nearby = storage.starting_with(f"{folder}/") if storage.is_local(path) else []
    hint = did_you_mean(name, [file.path.rpartition("/")[2] for file in nearby])
    raise ConfigurationError(f"the input does not exist: no file matches {path}.{hint}")


def _common_format(files: Sequence[File]) -> str:
    examples: dict[str, str] = {}
    for file in files:
        format_ = format_of(file.path)
        if format_ is None:
            raise ConfigurationError(
                f"the name of {file.path} does not tell its format. Give input_format: {', '.join(_OPTIONS)}."
            )
        examples.setdefault("jsonl" if format_ == "json" else format_, file.path)
    if len(examples) > 1:
        raise ConfigurationError(
            f"the input mixes formats, as in {' and '.join(examples.values())}. Narrow it with a glob such "
            "as *.csv, or give input_format."
        )
    return next(iter(examples))


def _refuse_idle(format_: str, **options: object) -> None:
    if format_ not in _OPTIONS:
        raise ConfigurationError(f'input_format "{format_}" is not one of {", ".join(_OPTIONS)}.')
    for name, value in options.items():
        if value is not None and name not in _OPTIONS[format_]:
            raise ConfigurationError(f"{name} would do nothing for {format_} input. Leave it out.")
