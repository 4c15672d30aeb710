"""Three-part names, against a loopback Unity Catalog."""

import asyncio
import json
import logging
import os

import cloudpickle
import pyarrow as pa
import pytest
from databricks.sdk.service.catalog import TableInfo as DatabricksTable
from deltalake import DeltaTable, write_deltalake
from unitycatalog.client import ApiClient, Configuration, TablesApi

from beam_llm import ConfigurationError, JobError, run_inference
from beam_llm.connectors.locations import Cloud, in_catalog, open_sink, open_source, open_stream_sink
from beam_llm.core.options import InputOptions
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission
from tests.connectors.delta.support import new_write
from tests.models.folders import contents, fetch, resolve, write_model
from tests.support.catalog import API, PRINCIPAL, TOKEN, Catalog
from tests.support.jobs import read_delta, run_job
from tests.support.registry import save_model
from tests.support.stand_in import MODEL, answer_to

TICKETS, TRIAGE, LLM = "main.support.tickets", "main.support.triage", "main.support.llm"


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    write_deltalake(tmp_path / "my tickets", pa.table({"id": [1, 2], "prompt": ["a", "b"]}))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    with Catalog() as running:
        running.objects["catalogs/main"] = {"name": "main", "storage_root": (tmp_path / "root").as_uri()}
        running.objects["schemas/main.support"] = {"name": "support", "catalog_name": "main"}
        running.add_table(TICKETS, (tmp_path / "my tickets").as_uri(), table_type="MANAGED")
        monkeypatch.setenv("DATABRICKS_HOST", f"{running.url}/?o=123")
        monkeypatch.setenv("DATABRICKS_TOKEN", TOKEN)
        yield running


def source(location):
    return open_source(location, InputOptions(), Cloud(), (), "prompt")


def as_the_client_sees(catalog, name):
    async def get():
        settings = Configuration(host=catalog.url + API)
        async with ApiClient(settings, "Authorization", f"Bearer {TOKEN}") as client:
            return await TablesApi(client).get_table(name)

    return asyncio.run(get())


def test_input_model_and_output_are_three_part_names(catalog, managed, tmp_path, monkeypatch, caplog):
    catalog.add_model(LLM, save_model(tmp_path / "v1", managed.model, prompt_template="Ticket: {prompt}"))
    monkeypatch.setenv("DATABRICKS_HOST", catalog.url)
    submit, graphs = Submission.submit, []
    monkeypatch.setattr(
        Submission, "submit", lambda job: graphs.append(cloudpickle.dumps(job)) or submit(job)
    )
    caplog.set_level(logging.INFO)

    run = run_inference(TICKETS, output_table=TRIAGE, partition_by="id", **managed.options(model_name=LLM))

    table, report = as_the_client_sees(catalog, TRIAGE), run.get_result()
    assert (table.table_type, table.storage_location) == ("EXTERNAL", (tmp_path / "root" / TRIAGE).as_uri())
    rows = read_delta(table.storage_location)
    assert sorted(row["model_output"] for row in rows) == [answer_to("Ticket: a"), answer_to("Ticket: b")]
    assert [column.name for column in table.columns] == list(rows[0])
    assert [column.name for column in table.columns if column.partition_index == 0] == ["id"]
    assert report["model_identity"].startswith(f"mlflow:{LLM}/1@")
    assert TOKEN not in f"{graphs}{report}{run.config}{caplog.text}{managed.starts[0]['arguments']}"
    assert os.listdir() == []


def test_a_table_is_registered_only_by_a_job_that_commits(catalog, server, tmp_path):
    def run(**more):
        return run_job(
            f"uc://{TICKETS}", f"uc://{TRIAGE}", endpoint=server.url, table_operation="append", **more
        )

    with pytest.raises(JobError, match="max_error_rate"):
        run(prompt_template="{{ prompt.absent.more }}")
    assert f"tables/{TRIAGE}" not in catalog.objects
    catalog.faults["POST"] = [403]
    with pytest.raises(JobError, match=r"rows were committed.*permission denied"):
        run()
    run()

    assert sorted(server.prompts) == ["a", "b"]
    assert [len(block) for block in source(TRIAGE).blocks()] == [2]


def test_a_merge_creates_its_table_and_then_finds_it(catalog, server):
    for rows in ([{"id": 1, "prompt": "a"}], TICKETS):
        run_job(rows, TRIAGE, endpoint=server.url, table_operation="merge", pk_column="id")

    assert server.prompts == ["a", "b"]
    assert len(read_delta(as_the_client_sees(catalog, TRIAGE).storage_location)) == 2


def test_a_remote_job_or_a_stream_registers_at_launch_with_sparks_types(catalog, server, tmp_path):
    spec = JobSpec.parse(
        input_source=TICKETS, model_name=MODEL, output_table=TRIAGE, endpoint=server.url, runner="FlinkRunner"
    )
    Submission.prepare(spec, {}, str(tmp_path / "report.json"))
    assert DeltaTable(as_the_client_sees(catalog, TRIAGE).storage_location).count() == 0

    nested = pa.struct({"a b": pa.list_(pa.int32()), "m": pa.map_(pa.string(), pa.int8())})
    types = {"n": pa.int32(), "d": pa.decimal128(9, 2), "t": pa.timestamp("us"), "s": nested}
    catalog.objects["schemas/main.support"]["properties"] = {"beam_llm.location": f"{tmp_path}/chosen/"}
    open_stream_sink("main.support.live", Cloud(), 60).prepare(new_write(pa.schema(types)))
    table = as_the_client_sees(catalog, "main.support.live")

    assert table.storage_location == (tmp_path / "chosen/main.support.live").as_uri()
    assert [(column.type_name, column.type_text) for column in table.columns] == [
        ("INT", "int"),
        ("DECIMAL", "decimal(9,2)"),
        ("TIMESTAMP_NTZ", "timestamp_ntz"),
        ("STRUCT", "struct<`a b`:array<int>,m:map<string,tinyint>>"),
    ]
    stored = json.loads(DeltaTable(table.storage_location).schema().to_json())["fields"]
    assert [json.loads(column.type_json) for column in table.columns] == stored


def test_a_table_that_another_job_registers_first_must_be_at_the_same_place(catalog, tmp_path, caplog):
    first, second, third = (open_sink(TRIAGE, Cloud()) for _ in range(3))
    first.register(new_write())
    second.register(new_write())
    open_sink(TRIAGE, Cloud()).check(new_write(pa.schema({"other": pa.int64()}), operation="overwrite"))
    assert "SYNC METADATA" in caplog.text
    catalog.add_table(TRIAGE, tmp_path / "elsewhere")
    with pytest.raises(ConfigurationError, match="already exists"):
        third.register(new_write())


def test_a_bare_name_is_the_catalogs_only_if_it_can_mean_nothing_else(catalog, monkeypatch):
    os.mkdir("a.b.c")
    names = [TICKETS, "`my-main`.b.c", "uc://a.b.csv", "uc://a.b.c"]
    assert list(map(in_catalog, names)) == [TICKETS, "my-main.b.c", "a.b.csv", "a.b.c"]
    assert not any(
        map(in_catalog, ["a.b.c", "a.b.csv", "a.csv.gz", "./a.b.d", "a.b", "a.b.c.d", "p:a.b", "a.*.d"])
    )
    with pytest.raises(ConfigurationError, match=r"is not uc://catalog\.schema\.name"):
        source("uc://support/tickets")
    monkeypatch.delenv("DATABRICKS_HOST")
    assert in_catalog(TICKETS) is None
    with pytest.raises(ConfigurationError, match="Set DATABRICKS_HOST"):
        source(f"uc://{TICKETS}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"table_type": "VIEW"}, "of type VIEW"),
        ({"table_type": "STREAMING_TABLE"}, "of type STREAMING_TABLE"),
        ({"row_filter": {"function_name": "main.support.f", "input_column_names": ["id"]}}, "row filter"),
        ({"columns": [{"name": "id", "mask": {"function_name": "main.support.f"}}]}, "column mask"),
        ({"data_source_format": "CSV"}, "its format is CSV"),
        ({"storage_location": "abfss://box/table"}, "stored where a job cannot reach"),
    ],
)
def test_a_table_whose_files_are_not_its_rows_is_refused(catalog, tmp_path, fields, message):
    assert DatabricksTable.from_dict(fields).as_dict() == fields
    catalog.add_table(TRIAGE, tmp_path / "my tickets")
    catalog.extensions[f"tables/{TRIAGE}"] = fields
    for open_ in (source, lambda name: open_sink(name, Cloud())):
        with pytest.raises(ConfigurationError, match=message):
            open_(TRIAGE)


def test_an_output_that_cannot_be_made_is_refused_at_launch(catalog, server):
    def refused(message, input_source, output, **more):
        with pytest.raises(ConfigurationError, match=message):
            run_job(input_source, output, endpoint=server.url, **more)

    refused("it is a managed table", "in.csv", TICKETS)
    refused('no schema "main.sales"', TICKETS, "main.sales.triage")
    refused(r"no table .*write \./main", "main.support.tikets", TRIAGE)
    refused("on this machine, which workers cannot reach", TICKETS, TRIAGE, runner="DataflowRunner")
    refused("launcher does not get Unity Catalog's token", TICKETS, TRIAGE, template="gs://bucket/t.json")
    catalog.objects[f"tables/{TICKETS}"]["table_type"] = "EXTERNAL"
    refused("is also the input", TICKETS, f"uc://{TICKETS}")
    del catalog.objects["catalogs/main"]["storage_root"]
    refused(r"beam_llm\.location", TICKETS, TRIAGE)


def test_signing_in(catalog, monkeypatch):
    catalog.faults["GET"] = [503]
    assert source(TICKETS).name == f"uc://{TICKETS}"
    for token, message in [("wrong-token", "HTTP 401"), ("wrong\ntoken", "the token alone")]:
        monkeypatch.setenv("DATABRICKS_TOKEN", token)
        with pytest.raises(ConfigurationError, match=message) as refusal:
            source(TICKETS)
        assert "wrong" not in str(refusal.value)
    monkeypatch.delenv("DATABRICKS_TOKEN")
    monkeypatch.setenv("DATABRICKS_CLIENT_ID", PRINCIPAL[0])
    monkeypatch.setenv("DATABRICKS_CLIENT_SECRET", PRINCIPAL[1])
    assert source(TICKETS).schema.names == ["id", "prompt"]


def test_a_model_takes_a_version_and_on_databricks_an_alias(catalog, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABRICKS_HOST", catalog.url)
    folders = [write_model(tmp_path / f"v{seed}", seed=seed) for seed in range(2)]
    catalog.add_model(LLM, *folders)
    assert contents(fetch(f"uc://{LLM}/1")) == contents(folders[0])
    assert resolve(LLM).identity.startswith(f"mlflow:{LLM}/2@")
    assert resolve(LLM).source.needs_local_login()
    for name, message in [(f"{LLM}@champion", "has no aliases"), (f"{LLM}2", "has no model")]:
        with pytest.raises(ConfigurationError, match=message):
            resolve(name)

    catalog.extensions[f"models/{LLM}"] = {"metastore_id": "1"}
    with pytest.raises(
        ConfigurationError, match="cannot open"
    ):  # Only Databricks has the routes that follow.
        resolve(f"{LLM}@champion")
    assert catalog.requests[-1][1].startswith("/api/2.0/mlflow/unity-catalog/")
