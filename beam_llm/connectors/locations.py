"""Picks the connector for a location. Each is imported only when it is used."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from beam_llm.connectors.base import Sink, Source
from beam_llm.connectors.bigquery import is_bigquery
from beam_llm.connectors.files.formats import format_of
from beam_llm.connectors.pubsub_names import is_pubsub
from beam_llm.connectors.streams import StreamSink
from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import InputOptions
from beam_llm.schemas import table_schema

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
    if isinstance(location, str) and not location.startswith(DELTA) and not is_bigquery(location):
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
    is_file = not (is_pubsub(location) or location.startswith(DELTA) or is_bigquery(location))
    return format_of(location.rstrip("/")) if is_file else None


def open_sink(location: str, cloud: Cloud, *, escape_formulas: bool = True) -> Sink:
    if is_pubsub(location):
        raise ConfigurationError(
            f"a batch job commits all its rows at once, which Pub/Sub ({location}) cannot do. "
            "Write to files, delta:PATH or BigQuery, or read from Pub/Sub too."
        )
    if location.startswith(DELTA):
        from beam_llm.connectors.delta import DeltaSink

        return DeltaSink(location.removeprefix(DELTA))
    if is_bigquery(location):
        from beam_llm.connectors.bigquery import BigQuerySink

        return BigQuerySink(location, **vars(cloud))
    from beam_llm.connectors.files import FileSink

    if _LIKE_A_TABLE.fullmatch(location):
        progress.warn(
            f"{location} is taken for a file. Write bq://{location} for BigQuery, or ./{location} for a file."
        )
    return FileSink(location, escape_formulas=escape_formulas)


def open_stream_sink(location: str, cloud: Cloud, window_secs: float) -> StreamSink:
    if is_pubsub(location):
        from beam_llm.connectors.pubsub import PubSubSink

        return PubSubSink(location)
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
