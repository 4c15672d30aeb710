"""Runs bqemulator: `python -m tests.support.bigquery_emulator FOLDER PORT GRPC_PORT`.

It loads `gs://` files from the GCS emulator's FOLDER. Each patch below mends one way in which the
emulator differs from what BigQuery documents, and which the connector relies on.
"""

import base64
import json
import sys
import tempfile
from pathlib import Path

import sqlglot
from bqemulator.api.routes import jobs, tables
from bqemulator.catalog.memory_repository import MemoryCatalogRepository
from bqemulator.config import Settings
from bqemulator.domain.errors import ResourceRef, resource_already_exists
from bqemulator.jobs import executor
from bqemulator.server import run_forever
from bqemulator.storage.engine import DuckDBEngine
from bqemulator.storage.sql_identifiers import quoted_table_ref

from tests.support.lifeline import exit_when_stdin_closes


def around(module, name):
    """Replaces a function with one that takes the original as its first argument."""

    def replace(wrapper):
        original = getattr(module, name)
        setattr(module, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        return wrapper

    return replace


@around(tables, "bq_schema_to_duckdb_columns")
def allow_keywords_in_records(columns, fields):
    """A record's field may be called `from`."""

    def quoted(field):
        inner = [{**quoted(sub), "name": f'"{sub["name"]}"'} for sub in field.get("fields", ())]
        return {**field, "fields": inner}

    return columns(list(map(quoted, fields)))


@around(MemoryCatalogRepository, "update_table")
def add_new_columns(update, catalog, table):
    """A table whose schema is patched gets the columns themselves too."""
    if (old := catalog.get_table(table.project_id, table.dataset_id, table.table_id)) and old.schema_.fields:
        known = {field.name for field in old.schema_.fields}
        added = [tables._field_to_rest(field) for field in table.schema_.fields if field.name not in known]
        name = quoted_table_ref(table.project_id, table.dataset_id, table.table_id)
        for column, kind in tables.bq_schema_to_duckdb_columns(added):
            catalog._engine.execute(f'ALTER TABLE {name} ADD COLUMN IF NOT EXISTS "{column}" {kind}')
    return update(catalog, table)


def _for_duckdb(record, fields):
    loaded = {}
    known = {field.name.lower(): field for field in fields}
    for name, value in record.items():
        field = known[name.lower()]
        if field.mode == "REPEATED" and (value is None or None in value):
            raise ValueError(f"null in the array {name}")
        items = value if field.mode == "REPEATED" else [value]
        if field.type == "BYTES":
            items = [item and "".join(f"\\x{byte:02x}" for byte in base64.b64decode(item)) for item in items]
        elif field.fields:
            items = [None if item is None else _for_duckdb(item, field.fields) for item in items]
        loaded[field.name] = items if field.mode == "REPEATED" else items[0]
    return {field.name: loaded.get(field.name, [] if field.mode == "REPEATED" else None) for field in fields}


@around(executor, "_load_path_into_target")
def load_json_as_bigquery_does(load, path, job, ctx):
    """Bytes are base64, a missing array is empty, and unknown fields or nulls in arrays are errors."""
    if job.source_format != "NEWLINE_DELIMITED_JSON":
        return load(path, job, ctx)
    fields = ctx.catalog.get_table(job.project_id, job.dataset_id, job.table_id).schema_.fields
    with open(path, "rb") as lines, tempfile.NamedTemporaryFile("w") as converted:
        converted.writelines(json.dumps(_for_duckdb(json.loads(line), fields)) + "\n" for line in lines)
        converted.flush()
        return load(converted.name, job, ctx)


@around(executor, "_copy_table_into_destination")
async def copy_schema_and_count(copy, *, ctx, **job):
    """WRITE_TRUNCATE replaces the schema too, and a table knows how many rows were copied into it."""
    destination = job["dst_proj"], job["dst_ds"], job["dst_table_id"]
    source = ctx.catalog.get_table(job["src_proj"], job["src_ds"], job["src_table_id"])
    if job["write_disposition"] == "WRITE_TRUNCATE" and source and ctx.catalog.get_table(*destination):
        ctx.engine.execute(f"DROP TABLE {quoted_table_ref(*destination)}")
        ctx.catalog.delete_table(*destination)
    await copy(ctx=ctx, **job)
    [rows] = ctx.engine.execute(f"SELECT COUNT(*) FROM {quoted_table_ref(*destination)}").fetchone()
    ctx.catalog.update_table(ctx.catalog.get_table(*destination).model_copy(update={"num_rows": rows}))


@around(jobs, "_handle_load_job_with_async_envelope")
@around(jobs, "execute_copy_job")
async def refuse_a_repeated_job_id(execute, project, job_id, config, ctx):
    if ctx.catalog.get_job(project, job_id):
        raise resource_already_exists(ResourceRef("job", project, resource_id=job_id))
    return await execute(project, job_id, config, ctx)


@around(jobs, "_handle_query_job")
async def keep_results_and_name_tables(handle, project, job_id, config, *, ctx, **options):
    """The Storage Read API can read a query's result, and a dry run names the tables that it reads."""
    job = await handle(project, job_id, config, ctx=ctx, **options)
    if options["dry_run"]:
        read = sqlglot.parse_one(config["query"]["query"], "bigquery").find_all(sqlglot.exp.Table)
        job["statistics"]["query"]["referencedTables"] = [
            {"projectId": table.catalog or project, "datasetId": table.db, "tableId": table.name}
            for table in read
            if table.db
        ]
    elif job.statistics.get("query", {}).get("statementType") == "SELECT" and not job.error_result:
        where = job.configuration["query"]["destinationTable"]
        name = quoted_table_ref(where["projectId"], where["datasetId"], where["tableId"])
        ctx.engine.execute(f"CREATE SCHEMA IF NOT EXISTS {name.rpartition('.')[0]}")
        ctx.engine.connection.register("query_result", executor.JOB_RESULTS[job_id])
        ctx.engine.execute(f"CREATE TABLE {name} AS SELECT * FROM query_result")
    return job


def main(folder, port, grpc_port):
    exit_when_stdin_closes()
    # DuckDB would download its extensions.
    DuckDBEngine._load_spatial = lambda self: None
    settings = Settings(
        rest_port=int(port),
        grpc_port=int(grpc_port),
        gcs_local_root=Path(folder, ".cloudstorage"),
        enable_format_extensions=False,
    )
    run_forever(settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
