"""Describes the staging table. A copy job needs it to be laid out as the destination is."""

import pyarrow as pa
from google.cloud.bigquery import SchemaField, Table, TableReference, TimePartitioning

from beam_llm.connectors.base import Write
from beam_llm.connectors.bigquery.names import table_id
from beam_llm.connectors.bigquery.schema import misfit, to_bigquery_schema, type_name
from beam_llm.core.errors import ConfigurationError, did_you_mean

_LAYOUT = ("timePartitioning", "rangePartitioning", "clustering", "encryptionConfiguration")


def staging_name(destination: TableReference, write: Write) -> TableReference:
    """In the destination's dataset, so that it has the same region and the same readers."""
    return TableReference.from_api_repr(
        {**destination.to_api_repr(), "tableId": f"beam_llm_staging_{write.attempt}"}
    )


def plan_staging(destination: TableReference, existing: Table | None, write: Write) -> Table:
    """The table to load, or a `ConfigurationError` if the destination cannot take the write."""
    fields = to_bigquery_schema(write.schema)
    staging = Table(staging_name(destination, write), fields)
    if write.partition_by:
        staging.time_partitioning = TimePartitioning(field=_partition_column(write))
    if existing is None:
        return staging

    name = table_id(destination)
    if existing.table_type != "TABLE":
        raise ConfigurationError(f"{name} is of type {existing.table_type}. Write to an ordinary table.")
    partition_column = getattr(existing.time_partitioning or existing.range_partitioning, "field", None)
    if write.partition_by and write.partition_by[0].lower() != (partition_column or "").lower():
        raise ConfigurationError(
            f'{name} is not partitioned by "{write.partition_by[0]}", and a write cannot change that. '
            "Leave partition_by out, or write to another table."
        )
    if write.merge and existing.require_partition_filter:
        raise ConfigurationError(
            f"{name} requires a partition filter, and a merge looks for keys in every partition. "
            "Unset require_partition_filter, or write to another table."
        )
    schema = [*existing.schema, *(new_fields(existing, fields) if write.merge else ())]
    reason = misfit(write.schema, schema)
    if reason and write.operation != "overwrite":
        raise write.refusal(name, reason)
    # An overwrite with the same columns keeps their descriptions and policy tags.
    same = not reason and [field.name for field in existing.schema] == write.schema.names
    if write.operation != "overwrite" or same:
        staging.schema = schema
    for column in filter(None, [partition_column, *(existing.clustering_fields or ())]):
        if (needed := _type_of(column, existing.schema)) != _type_of(column, staging.schema):
            raise ConfigurationError(
                f'{name} is partitioned or clustered by "{column}" ({needed}), which the rows lack. '
                "Keep that column, or write to another table."
            )
    layout = {key: value for key, value in existing.to_api_repr().items() if key in _LAYOUT}
    return Table.from_api_repr(staging.to_api_repr() | layout)


def new_fields(table: Table, fields: list[SchemaField]) -> list[SchemaField]:
    return [field for field in fields if _type_of(field.name, table.schema) is None]


def _type_of(column: str, fields: list[SchemaField]) -> str | None:
    return next((type_name(field) for field in fields if field.name.lower() == column.lower()), None)


def _partition_column(write: Write) -> str:
    column, names = write.partition_by[0], write.schema.names
    if column not in names:
        raise ConfigurationError(
            f'partition_by names "{column}", which the rows lack.{did_you_mean(column, names)}'
        )
    type_ = write.schema.field(column).type
    if len(write.partition_by) > 1 or not (pa.types.is_date(type_) or pa.types.is_timestamp(type_)):
        raise ConfigurationError(
            f"BigQuery takes one date or timestamp column in partition_by, "
            f"not {', '.join(write.partition_by)}."
        )
    return column
