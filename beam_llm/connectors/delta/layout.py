"""Decides a write's Delta types and partitions, and whether an existing table can take them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

import pyarrow as pa

from beam_llm.connectors.base import Write
from beam_llm.connectors.delta.table import arrow_schema, unwritable_features
from beam_llm.core.arrow import is_bytes, is_list, is_text
from beam_llm.core.errors import ConfigurationError, did_you_mean

if TYPE_CHECKING:
    from deltalake import DeltaTable

_NEAREST = {
    **{same: same for same in (pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64())},
    **{same: same for same in (pa.float32(), pa.float64(), pa.date32())},
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}
_PARTITION_TYPES = (
    *(pa.types.is_string, pa.types.is_integer, pa.types.is_boolean),
    *(pa.types.is_date, pa.types.is_timestamp),
)
_UNESCAPED = "!$&'()+,/:;=@"


@dataclass(frozen=True)
class Layout:
    """How the rows of a write become a table's files."""

    rows: pa.Schema
    """The rows' columns in Delta's types, but for JSON and all-null ones, which a cast settles."""
    table: pa.Schema
    """The table's schema after the commit."""
    partition_by: tuple[str, ...]


def plan_layout(write: Write, table: "DeltaTable | None", name: str) -> Layout:
    """The layout of `write` in `table`, or a `ConfigurationError` that says why there is none."""
    rows = pa.schema(_delta_fields(write.schema, "", loose=True))
    layout = Layout(rows, pa.schema(_delta_fields(write.schema, "", loose=False)), write.partition_by)
    if table is not None:
        layout = _within(table, layout, write, name)
    _check_partitions(layout, name)
    return layout


def _delta_fields(fields: Iterable[pa.Field], parent: str, loose: bool) -> list[pa.Field]:
    """The fields with Delta's types. All are nullable, since a value that does not fit becomes null."""
    seen: dict[str, pa.Field] = {}
    for field in fields:
        if twin := seen.get(field.name.lower()):
            raise ConfigurationError(
                f'Delta ignores case, so columns "{parent}{twin.name}" and "{parent}{field.name}" clash. '
                "Rename one, or leave it out of keep_columns."
            )
        seen[field.name.lower()] = pa.field(field.name, _delta_type(field.type, parent + field.name, loose))
    return list(seen.values())


def _delta_type(type_: pa.DataType, column: str, loose: bool) -> pa.DataType:
    if isinstance(type_, pa.JsonType) or pa.types.is_null(type_):
        return type_ if loose else pa.string()
    if is_text(type_):
        return pa.string()
    if pa.types.is_dictionary(type_):
        return _delta_type(type_.value_type, column, loose)
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", "UTC" if type_.tz else None)
    if pa.types.is_decimal(type_) and 0 <= type_.scale <= type_.precision <= 38:
        return pa.decimal128(type_.precision, type_.scale)
    if is_bytes(type_):
        return pa.binary()
    if pa.types.is_struct(type_) and type_.num_fields:
        return pa.struct(_delta_fields(type_, f"{column}.", loose))
    if pa.types.is_map(type_):
        return pa.map_(
            _delta_type(type_.key_type, column, loose), _delta_type(type_.item_type, column, loose)
        )
    if is_list(type_):
        return pa.list_(_delta_type(type_.value_type, column, loose))
    if isinstance(type_, pa.BaseExtensionType) or type_ not in _NEAREST:
        raise ConfigurationError(
            f'Delta has no type for column "{column}" ({type_}). Convert it, or leave it out of keep_columns.'
        )
    return _NEAREST[type_]


def _within(table: "DeltaTable", new: Layout, write: Write, name: str) -> Layout:
    metadata = table.metadata()
    if features := unwritable_features(table):
        raise ConfigurationError(
            f"{name} uses {', '.join(features)}, which this writer does not uphold. Write to another table."
        )
    append_only = metadata.configuration.get("delta.appendOnly", "").lower() == "true"
    if append_only and write.operation != "append":
        raise ConfigurationError(
            f"{name} is append-only (delta.appendOnly). Append, or write to another table."
        )
    partition_by = tuple(metadata.partition_columns)
    if write.partition_by not in ((), partition_by):
        raise ConfigurationError(
            f"{name} is partitioned by {', '.join(partition_by) or 'nothing'}, which a write cannot change. "
            "Leave partition_by out, or write to another table."
        )
    existing = arrow_schema(table)
    if write.merge:
        _check_rewritable(table, name)
        existing = pa.schema([*existing, *(field for field in new.table if field.name not in existing.names)])
        _delta_fields(existing, "", loose=False)  # A new name may differ from an old one only in case.
    misfit = _fields_misfit(write.schema, existing, "")
    if write.operation != "overwrite" and misfit:
        raise write.refusal(name, misfit)
    # An overwrite with the same columns keeps the table's comments and NOT NULL marks.
    keep = write.operation != "overwrite" or (not misfit and existing.names == write.schema.names)
    return Layout(new.rows, existing if keep else new.table, partition_by)


def _check_rewritable(table: "DeltaTable", name: str) -> None:
    if table.metadata().configuration.get("delta.enableChangeDataFeed", "").lower() == "true":
        raise ConfigurationError(
            f"{name} has a change data feed, for which a merge writes no change files. "
            "Unset delta.enableChangeDataFeed, or write to another table."
        )
    files = pa.table(table.get_add_actions())
    # delta-rs cannot name a file's vector in a remove action, so the file would stay.
    if "deletion_vector" in files.column_names and files["deletion_vector"].null_count < len(files):
        raise ConfigurationError(
            f"{name} has files with deletion vectors, which a merge cannot replace. "
            "Rewrite them with REORG TABLE ... APPLY (PURGE), or write to another table."
        )
    for path in files["path"].to_pylist():
        # A remove action must spell the path as the log does, and delta-rs has only one spelling.
        if re.match(r"/|\w+:/", path) or quote(unquote(path), safe=_UNESCAPED) != path:
            raise ConfigurationError(
                f"a merge cannot replace the file {path} of {name}, since it is outside the table's folder "
                "or its name is not URL-encoded in the log. Overwrite the table once, or write to another."
            )


def _fields_misfit(ours: Iterable[pa.Field], theirs: Iterable[pa.Field], parent: str) -> str | None:
    """Why the table's fields cannot take ours, if they cannot."""
    unmatched = {field.name: field for field in theirs}
    for field in ours:
        if field.name not in unmatched:
            return f'it has no column "{parent}{field.name}"'
        if misfit := _misfit(field, unmatched.pop(field.name), parent + field.name):
            return misfit
    required = [name for name, field in unmatched.items() if not field.nullable]
    return f'its column "{parent}{required[0]}" is NOT NULL and the rows lack it' if required else None


def _misfit(ours: pa.Field, theirs: pa.Field, column: str) -> str | None:
    new, old = ours.type, theirs.type
    if ours.nullable and not theirs.nullable:
        return f'its column "{column}" is NOT NULL and the rows\' column is nullable'
    if pa.types.is_struct(new) and pa.types.is_struct(old):
        return _fields_misfit(new, old, f"{column}.")
    if pa.types.is_map(new) and pa.types.is_map(old):
        return _misfit(new.key_field, old.key_field, column) or _misfit(
            new.item_field, old.item_field, column
        )
    if is_list(new) and is_list(old):
        return _misfit(new.value_field, old.value_field, column)
    if pa.types.is_null(new) or _delta_type(new, column, loose=False) == old:
        return None
    return f'its column "{column}" is {old}, not {new}'


def _check_partitions(layout: Layout, name: str) -> None:
    columns = layout.table.names
    for column in layout.partition_by:
        if column not in columns:
            raise ConfigurationError(
                f'{name} is to be partitioned by "{column}", which the rows lack.'
                f"{did_you_mean(column, columns)} (columns: {', '.join(columns)})"
            )
        type_ = layout.table.field(column).type
        if column in layout.rows.names and isinstance(layout.rows.field(column).type, pa.JsonType):
            type_ = pa.json_()
        if not any(is_kind(type_) for is_kind in _PARTITION_TYPES):
            raise ConfigurationError(
                f'cannot partition {name} by "{column}" ({type_}). '
                "partition_by takes string, integer, boolean, date and timestamp columns."
            )
    if len(set(layout.partition_by)) < len(layout.partition_by):
        raise ConfigurationError("partition_by names a column twice. Name each once.")
    if not set(layout.rows.names) - set(layout.partition_by):
        raise ConfigurationError(f"{name} needs at least one column that is not in partition_by.")
