"""Picks the connector for a location. Each is imported only when it is used."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from beam_llm.connectors.base import Sink, Source, Write
from beam_llm.connectors.bigquery import is_bigquery
from beam_llm.connectors.files.formats import format_of, input_format_of
from beam_llm.connectors.pubsub_names import is_pubsub
from beam_llm.core import progress
from beam_llm.core.catalog import SCHEME, catalog_name
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import InputOptions
from beam_llm.schemas import table_schema

if TYPE_CHECKING:
    from beam_llm.connectors.streams import StreamSink

DELTA = "delta:"
_LIKE_A_TABLE = re.compile(r"[a-z][a-z0-9-]+:[A-Za-z_]\w*\.\w+")
_FILE_OPTIONS = ("input_format", "input_schema", "csv_delimiter", "encoding", "sheet")


@dataclass(frozen=True)
class Cloud:
    """What BigQuery needs from the pipeline's options."""

    project: str | None = None
    temp_location: str | None = None

    @classmethod
    def of(cls, beam_options: Mapping[str, Any]) -> Self:
        return cls(beam_options.get("project"), beam_options.get("temp_location"))


def in_catalog(location: Any) -> str | None:
    """The location's name in Unity Catalog, if it is one."""
    if not isinstance(location, str) or (input_format_of(location) and not location.startswith(SCHEME)):
        return None
    return catalog_name(location)


def is_delta(location: str) -> bool:
    return location.startswith(DELTA) or bool(in_catalog(location))


def stored_at(location: Any, *, writing: bool) -> Any:
    """The location, with a name in Unity Catalog looked up as `delta:PATH`."""
    if not (name := in_catalog(location)):
        return location
    from beam_llm.connectors.delta.catalog import find_root

    return DELTA + find_root(name, writing=writing)


def register_output(sink: Sink, write: Write) -> None:
    """Registers a new table in Unity Catalog at launch, for workers that do not get the catalog's token."""
    from beam_llm.connectors.delta.catalog import CatalogSink

    if isinstance(sink, CatalogSink):
        sink.register(write)


def open_source(
    location: Any, options: InputOptions, cloud: Cloud, wanted: Sequence[str], text_column: str
) -> Source:
    """`wanted` are the columns that the job names, and `text_column` is for a file of plain lines."""
    if is_pubsub(location):
        raise ConfigurationError(
            f"{location} is a stream, and this needs an input that ends. Give a sample of it as a file."
        )
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if isinstance(location, str) and _is_files(location):
        from beam_llm.connectors.files import FileSource

        return FileSource(
            location,
            input_format=options.input_format,
            schema=None if options.input_schema is None else table_schema(options.input_schema),
            csv_delimiter=options.csv_delimiter,
            encoding=options.encoding,
            sheet=options.sheet,
            wanted=wanted,
            text_column=text_column,
        )
    options.refuse(*_FILE_OPTIONS, because="with an input that is not files")
    if location is not None and not isinstance(location, str):
        from beam_llm.connectors.memory import MemorySource

        return MemorySource(location)
    if name := in_catalog(location):
        from beam_llm.connectors.delta.catalog import CatalogSource

        return CatalogSource(name)
    if location and location.startswith(DELTA):
        from beam_llm.connectors.delta import DeltaSource

        return DeltaSource(location.removeprefix(DELTA))
    from beam_llm.connectors.bigquery import BigQuerySource

    return BigQuerySource(location, query=options.input_query, limit=options.limit, **vars(cloud))


def is_csv(location: str) -> bool:
    """Whether the output is CSV or TSV, in which a spreadsheet would run a formula."""
    return _file_format(location) in ("csv", "tsv")


def is_one_parquet_file(location: str) -> bool:
    return _file_format(location) == "parquet" and "*" not in location


def _file_format(location: str) -> str | None:
    return format_of(location.rstrip("/")) if _is_files(location) else None


def _is_files(location: str) -> bool:
    return not (is_pubsub(location) or is_delta(location) or is_bigquery(location))


def open_sink(
    location: str, cloud: Cloud, *, escape_formulas: bool = True, partition_by: Sequence[str] = ()
) -> Sink:
    if is_pubsub(location):
        raise ConfigurationError(
            f"a batch job commits all its rows at once, which Pub/Sub ({location}) cannot do. "
            "Write to files, delta:PATH or BigQuery, or read from Pub/Sub too."
        )
    if name := in_catalog(location):
        from beam_llm.connectors.delta.catalog import CatalogSink

        return CatalogSink(name)
    if location.startswith(DELTA):
        from beam_llm.connectors.delta import DeltaSink

        return DeltaSink(location.removeprefix(DELTA))
    if is_bigquery(location):
        from beam_llm.connectors.bigquery import BigQuerySink

        return BigQuerySink(location, **vars(cloud))
    if partition_by and _file_format(location) in (None, "parquet"):
        from beam_llm.connectors.files.partitioned import PartitionedSink

        return PartitionedSink(location, partition_by)
    from beam_llm.connectors.files import FileSink

    if _LIKE_A_TABLE.fullmatch(location):
        progress.warn(
            f"{location} is taken for a file. Write bq://{location} for BigQuery, or ./{location} for a file."
        )
    return FileSink(location, escape_formulas=escape_formulas)


def open_stream_sink(location: str, cloud: Cloud, window_secs: float) -> "StreamSink":
    if is_pubsub(location):
        from beam_llm.connectors.pubsub import PubSubSink

        return PubSubSink(location)
    if name := in_catalog(location):
        from beam_llm.connectors.delta.catalog import CatalogStream

        return CatalogStream(name, window_secs)
    if location.startswith(DELTA):
        from beam_llm.connectors.delta import DeltaStream

        return DeltaStream(location.removeprefix(DELTA), window_secs)
    if is_bigquery(location):
        from beam_llm.connectors.bigquery import BigQueryStream

        return BigQueryStream(location, cloud.project)
    raise ConfigurationError(
        f"a stream never ends, so it cannot finish the files {location}. "
        "Write to delta:PATH, project:dataset.table or projects/PROJECT/topics/NAME."
    )
