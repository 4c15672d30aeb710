"""Tables' names, as users write them."""

import re
from typing import TYPE_CHECKING

from beam_llm.connectors.files.formats import input_format_of
from beam_llm.core.errors import ConfigurationError

if TYPE_CHECKING:
    from google.cloud.bigquery import TableReference

# An older project's id begins with its domain, as in example.com:sales.
_PROJECT = r"(?:[a-z0-9-]+(?:\.[a-z0-9-]+)+:)?[a-z][a-z0-9-]*[a-z0-9]"
# No backtick or backslash passes, so a quoted name stays a name in SQL.
_IN_PROJECT = r"(?P<dataset>[A-Za-z0-9_]+)\.(?P<table>[\w -]+)"


def is_bigquery(location: str) -> bool:
    """Whether the location is meant as a BigQuery table, well formed or not.

    A name with a file's ending, such as `run-10:30.jsonl`, is a file unless it starts with `bq://`.
    """
    if location.startswith("bq://"):
        return True
    if location.startswith("delta:") or input_format_of(location):
        return False
    return bool(re.fullmatch(rf"{_PROJECT}:[^/\\:]+", location))


def parse_table(location: str) -> "TableReference":
    from google.cloud.bigquery import DatasetReference

    for form in (rf"(?P<project>{_PROJECT}):", rf"bq://(?P<project>{_PROJECT})[.:]"):
        if found := re.fullmatch(form + _IN_PROJECT, location):
            return DatasetReference(found["project"], found["dataset"]).table(found["table"])
    raise ConfigurationError(
        f'"{location}" is not a BigQuery table. Write project:dataset.table or bq://project.dataset.table.'
    )


def table_id(table: "TableReference") -> str:
    """The one spelling, which Beam takes too."""
    return f"{table.project}:{table.dataset_id}.{table.table_id}"
