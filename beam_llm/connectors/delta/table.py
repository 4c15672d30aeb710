"""Finds a table, and says which of its features we can honour."""

import json
import os
import re
from typing import TYPE_CHECKING

import pyarrow as pa

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError

if TYPE_CHECKING:
    from deltalake import DeltaTable

TablePath = str | os.PathLike[str]

_READABLE_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType"),
}
# Most of these are only permissions. Those that bind a writer once they are used follow.
_WRITABLE_FEATURES = {
    *("appendOnly", "changeDataFeed", "checkConstraints", "columnMapping", "deletionVectors"),
    *("generatedColumns", "invariants", "timestampNtz", "variantType"),
}
_COLUMN_RULES = {
    "delta.invariants": "invariants",
    "delta.generationExpression": "generated columns",
    "delta.identity.start": "identity columns",
    "__CHAR_VARCHAR_TYPE_STRING": "CHAR or VARCHAR lengths",
}


def table_root(path: TablePath) -> str:
    """The one spelling of a table's folder: absolute, with no links and no final slash."""
    text = os.fspath(path).removeprefix("file://")
    if not text or ("://" in text and not re.match(r"(gs|s3)://[^/]", text)):
        raise ConfigurationError(
            f'"{text}" cannot be a Delta table. Give a local folder, gs://BUCKET/FOLDER or s3://BUCKET/FOLDER.'
        )
    root = (
        storage.table_path(text).rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))
    )
    if found := re.search(r"%[0-9A-Fa-f]{2}|[?#*\[\]^|\\]", root):
        raise ConfigurationError(
            f'delta-rs misreads a path that holds "{found[0]}", as {root} does. Use another folder.'
        )
    return root


def storage_options(root: str) -> dict[str, str]:
    """For each call that gives delta-rs a path. They may hold credentials, so never keep them."""
    if storage.is_local(root):
        return {}
    from beam_llm.core.stores import buckets_for

    with storage.explained(f"open delta:{root}"):
        return buckets_for(root).delta_options(root)


def open_table(root: str, version: int | None = None) -> "DeltaTable | None":
    """A snapshot of the table, or None if there is no table."""
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError, TableNotFoundError

    try:
        return DeltaTable(root, version=version, storage_options=storage_options(root))
    except TableNotFoundError:
        return None
    except (DeltaError, OSError) as error:
        which = "" if version is None else f" at version {version}"
        raise ConfigurationError(f"cannot open delta:{root}{which}: {error}") from error


def arrow_schema(table: "DeltaTable") -> pa.Schema:
    return pa.schema(table.schema().to_arrow())


def column_mapping(table: "DeltaTable") -> str:
    return table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()


def unreadable_features(table: "DeltaTable") -> list[str]:
    """What the table uses that we would misread."""
    features = sorted(set(table.protocol().reader_features or ()) - _READABLE_FEATURES)
    if column_mapping(table) not in ("none", "name"):
        features.append(f"column mapping by {column_mapping(table)}")
    if re.search(r'[tT]ype":"variant"', _schema_json(table)):
        features.append("variant columns")
    binary = [field.name for field in arrow_schema(table) if pa.types.is_binary(field.type)]
    if set(binary) & set(table.metadata().partition_columns):
        features.append("a binary partition column")
    return features


def unwritable_features(table: "DeltaTable") -> list[str]:
    """What the table uses that plain Parquet files of ours could break."""
    protocol, schema = table.protocol(), _schema_json(table)
    features = sorted(set(protocol.writer_features or ()) - _WRITABLE_FEATURES)
    features += [feature for key, feature in _COLUMN_RULES.items() if f'"{key}":' in schema]
    if protocol.min_writer_version == 6:
        features.append("writer version 6")
    if column_mapping(table) != "none":
        features.append("column mapping")
    if any(key.startswith("delta.constraints.") for key in table.metadata().configuration):
        features.append("CHECK constraints")
    return features


def _schema_json(table: "DeltaTable") -> str:
    return json.dumps(json.loads(table.schema().to_json()), separators=(",", ":"))
