"""Files as a job's input."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from beam_llm.connectors.base import Source, equal_runs
from beam_llm.connectors.files.csv_layout import check_delimiter
from beam_llm.connectors.files.decoding import check_encoding
from beam_llm.connectors.files.documents import DocumentReader
from beam_llm.connectors.files.formats import input_format_of
from beam_llm.connectors.files.listing import Listing
from beam_llm.connectors.files.parquet import ParquetReader, count_rows, inspect
from beam_llm.connectors.files.partitions import add_partitions, partition_fields, without_stored
from beam_llm.connectors.files.reader import Reader, map_sample, sample_files
from beam_llm.connectors.files.text import TextReader
from beam_llm.core import progress, storage
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.storage import File

if TYPE_CHECKING:
    import apache_beam as beam

_OPTIONS = {
    "jsonl": ("input_schema", "encoding"),
    "json": ("input_schema", "encoding"),
    "csv": ("input_schema", "encoding", "csv_delimiter"),
    "tsv": ("input_schema", "encoding", "csv_delimiter"),
    "txt": ("encoding",),
    "documents": ("encoding",),
    "parquet": (),
    "excel": ("input_schema", "sheet"),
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
        sheet: str | None = None,
        wanted: Sequence[str] = (),
        text_column: str = "prompt",
    ) -> None:
        self.name = pattern
        with storage.explained(f"read {pattern}"):
            if pattern.startswith(storage.HUB_DATASETS):
                from beam_llm.core.stores.hub import pin

                # A run that is resumed after a new commit must still find its checkpoint.
                self._identity = pattern
                self.name = self._pattern = pin(pattern)
            else:
                self._identity = self._pattern = storage.table_path(pattern)
            files = _find(self._pattern, self.name)
            self._listing = Listing(self._pattern, files)
            format_ = input_format or _common_format(files)
            _refuse_idle(
                format_, input_schema=schema, csv_delimiter=csv_delimiter, encoding=encoding, sheet=sheet
            )
            encoding = None if encoding is None else check_encoding(encoding)
            folders = partition_fields(self._pattern, files, wanted, only_wanted=schema is not None)
            wanted = [name for name in wanted if name not in pa.schema(folders).names]
            self._reader: Reader
            if format_ == "parquet":
                self._reader = ParquetReader(files)
            elif format_ == "excel":
                from beam_llm.connectors.files.excel import ExcelReader

                self._reader = ExcelReader(files, sheet=sheet, schema=schema, wanted=wanted)
            elif format_ == "documents":
                self._reader = DocumentReader(encoding)
            else:
                self._reader = TextReader(
                    files,
                    format_,
                    schema=schema,
                    delimiter=None if csv_delimiter is None else check_delimiter(csv_delimiter),
                    encoding=encoding,
                    wanted=wanted,
                    text_column=text_column,
                )
        if format_ != "documents" and (empty := [file.path for file in files if not file.size]):
            others = f", and so are {len(empty) - 1:,} more files" if empty[1:] else ""
            progress.warn(f"The input {empty[0]} is empty (0 bytes){others}. Did an export fail?")
        self.partitions = without_stored(folders, self._reader.schema)
        self.schema = pa.schema([*self._reader.schema, *self.partitions])

    def version(self) -> str:
        return self._listing.digest

    def splits(self, limit: int | None) -> Iterator[tuple[File, Any]]:
        return cut(self._listing.files(), self._reader, limit)

    def read_split(self, split: tuple[File, Any]) -> Iterator[Block]:
        file, piece = split
        with contextlib.nullcontext() if self._reader.is_loaded(piece) else unchanged(file):
            for block in self._reader.blocks(piece):
                yield add_partitions(block, file.path, self.partitions)

    def sections(self, count: int) -> list[Iterator[Block]]:
        """Only Parquet can be entered in the middle of a file."""
        files = self._listing.files()
        if isinstance(self._reader, ParquetReader) and len(files) < count:
            return super().sections(count)
        return [self._read_splits(cut(run, self._reader, None)) for run in equal_runs(files, count)]

    def estimate_rows(self, row_bytes: float) -> int:
        files = self._listing.files()
        if isinstance(self._reader, ParquetReader):
            rows = sum(map_sample(lambda file: count_rows(inspect(file)[1]), files))
            row_bytes = sum(file.size for file in sample_files(files)) / max(rows, 1)
        return round(sum(file.size for file in files) / row_bytes)

    def _list_splits(self, limit: int | None) -> "beam.PTransform":
        from beam_llm.connectors.files.cutting import CutFiles  # Reading without a pipeline needs no Beam.

        if limit is not None:  # It counts across files, so one worker goes through them in order.
            return super()._list_splits(limit)
        return "Cut" >> CutFiles(self._listing, self._reader)

    def identity(self) -> str:
        return self._identity

    def places(self) -> Sequence[str]:
        return [storage.canonical(file.path) for file in self._listing.files()]


def cut(files: Sequence[File], reader: Reader, limit: int | None) -> Iterator[tuple[File, Any]]:
    """Pieces that hold the first `limit` rows of the files together."""
    for file in files:
        if limit == 0:
            return
        with unchanged(file):
            for rows, piece in reader.cut(file, limit):
                limit = None if limit is None else limit - rows
                yield file, piece


@contextlib.contextmanager
def unchanged(file: File) -> Iterator[None]:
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


def _find(path: str, pattern: str) -> list[File]:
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
        format_ = input_format_of(file.path)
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
