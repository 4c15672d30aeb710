"""BigQuery: read as Arrow streams, written by file loads and one job, or from a stream by inserts."""

import importlib
from typing import TYPE_CHECKING, Any

from beam_llm.connectors.bigquery.names import is_bigquery

if TYPE_CHECKING:
    from beam_llm.connectors.bigquery.schema import to_bigquery_schema
    from beam_llm.connectors.bigquery.sink import BigQuerySink
    from beam_llm.connectors.bigquery.source import BigQuerySource
    from beam_llm.connectors.bigquery.stream import BigQueryStream

__all__ = ["BigQuerySink", "BigQuerySource", "BigQueryStream", "is_bigquery", "to_bigquery_schema"]
# Loaded on first use, since every job asks `is_bigquery`, and Google's client is slow to load.
_MODULES = {
    "BigQuerySink": "sink",
    "BigQuerySource": "source",
    "BigQueryStream": "stream",
    "to_bigquery_schema": "schema",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
