"""Delta tables by their names in Unity Catalog.

The catalog gives only a table's location. Its files are reached with the job's own cloud credentials.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from beam_llm.connectors.base import Staged, Write
from beam_llm.connectors.delta.sink import DeltaSink
from beam_llm.connectors.delta.source import DeltaSource
from beam_llm.connectors.delta.stream import DeltaStream
from beam_llm.connectors.delta.table import open_table, table_root
from beam_llm.core import catalog, progress
from beam_llm.core.errors import ConfigurationError, JobError

_FOLDER_PROPERTY = "beam_llm.location"
_SQL_TYPES = {"byte": "tinyint", "short": "smallint", "integer": "int", "long": "bigint"}


def find_root(name: str, *, writing: bool) -> str:
    """The folder of a table, or of a new output."""
    return _root_of(name, catalog.get("tables", name), writing=writing)


class CatalogSource(DeltaSource):
    def __init__(self, name: str) -> None:
        super().__init__(find_root(name, writing=False))
        self.name = catalog.SCHEME + name

    def identity(self) -> str:
        return f"delta:{self.root}"


class CatalogSink(DeltaSink):
    """An external table. A new one is registered after its first commit, so a failed job leaves none."""

    def __init__(self, name: str) -> None:
        found = catalog.get("tables", name)
        super().__init__(_root_of(name, found, writing=True))
        self.name, self._full_name = catalog.SCHEME + name, name
        self._is_registered = found is not None
        self._columns = {column["name"].lower() for column in (found or {}).get("columns") or ()}

    def identity(self) -> str:
        return f"delta:{self.root}"

    def check(self, write: Write) -> None:
        super().check(write)
        if not self._is_registered and write.operation != "overwrite" and self.has_rows():
            progress.warn(f"{self.name} is new to the catalog, but {self.root} has rows, which it will keep.")
        if self._is_registered and self._columns != set(map(str.lower, self.layout(write).table.names)):
            progress.warn(
                f"The catalog will go on listing other columns than {self.name} has, since its API cannot "
                f"change them. In Databricks, run MSCK REPAIR TABLE {self._full_name} SYNC METADATA."
            )

    def is_committed(self, write: Write) -> bool:
        """A run that stopped before registering repeats its commit, which adds nothing and registers."""
        return self._is_registered and super().is_committed(write)

    def commit(self, staged: Sequence[Staged], write: Write) -> Any:
        result = super().commit(staged, write)
        try:
            self.register(write)
        except ConfigurationError as error:
            raise JobError(
                f"The rows were committed to delta:{self.root}, but {error} "
                "Then run the same command again, which sends no request twice."
            ) from None
        return result

    def register(self, write: Write) -> None:
        """Registers a new table, and first creates it with no rows if no commit has."""
        if self._is_registered:
            return
        if (table := open_table(self.root)) is None:
            self.commit(
                [], Write(write.schema, "append", f"{write.attempt}/new", write.attempt, write.partition_by)
            )
            return
        fields, partitions = (
            json.loads(table.schema().to_json())["fields"],
            table.metadata().partition_columns,
        )
        request = {
            **dict(zip(("catalog_name", "schema_name", "name"), self._full_name.split("."), strict=True)),
            "table_type": "EXTERNAL",
            "data_source_format": "DELTA",
            "storage_location": self.root if "://" in self.root else Path(self.root).as_uri(),
            "columns": [_column(field, position, partitions) for position, field in enumerate(fields)],
        }
        try:
            catalog.create_table(request)
        except ConfigurationError:
            # Another job may have been first, or the reply to this very request was lost.
            found = catalog.get("tables", self._full_name)
            if found is None or _root_of(self._full_name, found, writing=True) != self.root:
                raise
        self._is_registered = True


class CatalogStream(DeltaStream):
    """A stream has no last commit, so a new table is registered at launch."""

    def __init__(self, name: str, window_secs: float) -> None:
        self._table = CatalogSink(name)
        super().__init__(self._table.root, window_secs)
        self.name = self._table.name

    def prepare(self, write: Write) -> None:
        super().prepare(write)
        self._table.register(write)


def _root_of(name: str, table: dict[str, Any] | None, *, writing: bool) -> str:
    if table is None and not writing:
        raise ConfigurationError(
            f'Unity Catalog at {catalog.host()} has no table "{name}". For a file, write ./{name}.'
        )
    if table is not None and (fault := _fault(table, writing)):
        raise ConfigurationError(f"cannot {'write' if writing else 'read'} {name}: {fault}")
    location = table["storage_location"] if table else f"{_new_tables_folder(name)}/{name.lower()}"
    if location.startswith("file:"):
        location = "/" + unquote(location.removeprefix("file:")).lstrip("/")
    try:
        return table_root(re.sub(r"^s3a:", "s3:", location))
    except ConfigurationError as error:
        raise ConfigurationError(f"{name} is stored where a job cannot reach it: {error}") from None


def _fault(table: dict[str, Any], writing: bool) -> str | None:
    """Why the table's files cannot stand for the table, and what to do."""
    kind, location = table.get("table_type") or "UNKNOWN", table.get("storage_location")
    cure = "Name a new table, or an external one." if writing else "Save its rows as a table, and name that."
    if kind not in ("MANAGED", "EXTERNAL"):
        return f"it is of type {kind}, which only the catalog's own engine can serve. {cure}"
    if table.get("row_filter") or any(column.get("mask") for column in table.get("columns") or ()):
        return f"it has a row filter or a column mask, which direct access to its files would bypass. {cure}"
    if writing and kind == "MANAGED":
        return f"it is a managed table, and an outside commit could corrupt it. {cure}"
    if not location:
        return "the catalog does not show its location. Get the SELECT privilege on it."
    if table.get("data_source_format") != "DELTA":
        return f"its format is {table.get('data_source_format')}, not DELTA. Name its files: {location}."
    return None


def _new_tables_folder(name: str) -> str:
    schema_name = name.rpartition(".")[0]
    if (schema := catalog.get("schemas", schema_name)) is None:
        raise ConfigurationError(
            f'cannot create {name}: Unity Catalog at {catalog.host()} has no schema "{schema_name}".'
        )
    folder = (
        (schema.get("properties") or {}).get(_FOLDER_PROPERTY)
        or schema.get("storage_root")
        or (catalog.get("catalogs", name.partition(".")[0]) or {}).get("storage_root")
    )
    if not folder:
        raise ConfigurationError(
            f"cannot create {name}: neither its schema nor its catalog has a storage root. "
            f"Name a folder for new tables in the schema's property {_FOLDER_PROPERTY}, "
            "or create the table with a LOCATION first."
        )
    return str(folder).rstrip("/")


def _column(field: dict[str, Any], position: int, partitions: Sequence[str]) -> dict[str, Any]:
    """A field of Delta's schema as the catalog's `ColumnInfo`."""
    type_ = field["type"]
    kind, *digits = re.findall(r"\w+", type_) if isinstance(type_, str) else [type_["type"]]
    return {
        "name": field["name"],
        "position": position,
        "nullable": field["nullable"],
        "type_name": "INT" if kind == "integer" else kind.upper(),
        "type_text": _sql_type(type_),
        "type_json": json.dumps(field),
        **dict(zip(("type_precision", "type_scale"), map(int, digits), strict=False)),
        **({"partition_index": partitions.index(field["name"])} if field["name"] in partitions else {}),
    }


def _sql_type(type_: Any) -> str:
    if isinstance(type_, str):
        return _SQL_TYPES.get(type_, type_)
    if type_["type"] == "array":
        return f"array<{_sql_type(type_['elementType'])}>"
    if type_["type"] == "map":
        return f"map<{_sql_type(type_['keyType'])},{_sql_type(type_['valueType'])}>"
    members = (f"{_quoted(field['name'])}:{_sql_type(field['type'])}" for field in type_["fields"])
    return f"struct<{','.join(members)}>"


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f"`{name.replace('`', '``')}`"
