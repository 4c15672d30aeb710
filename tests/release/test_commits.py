"""An output that the release committed to knows that run's name, and takes appends under other names."""

import pyarrow.parquet as pq
import pytest
from google.cloud import bigquery

from tests.release.run_cases import DATASET, OUTPUTS, PROJECT, PROMPTS, RUN_ID, TABLE, append
from tests.release.support import IN_PROCESS, column, frozen, read_delta, read_jsonl, restore

STORED = [f"stored {prompt}" for prompt in PROMPTS]
READERS = {
    "jsonl": lambda folder: read_jsonl(folder / "out.jsonl"),
    "shards": lambda folder: [r for f in folder.glob("out-*.parquet") for r in pq.read_table(f).to_pylist()],
    "delta": lambda folder: read_delta(folder / "out"),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_released_run_id_adds_nothing_even_after_another_append(name, server, tmp_path):
    output = OUTPUTS[name].format(restore(f"outputs/{name}", tmp_path))

    append(output, server, ["Q: new"], run_id="night-2", **IN_PROCESS)
    repeated = append(output, server, run_id=RUN_ID, **({} if name == "jsonl" else IN_PROCESS))

    assert repeated["status"] == "DONE"
    assert server.row_prompts == ["Q: new"]
    assert column(READERS[name](tmp_path), "model_output") == ["live Q: new", *STORED]


def test_a_released_run_id_adds_nothing_to_bigquery(bigquery_emulator, gcs, server):
    stored = frozen("bigquery_commit.json")
    output, options = (
        f"{PROJECT}:{DATASET}.{TABLE}",
        {"pipeline_options": {"temp_location": gcs}, **IN_PROCESS},
    )
    with bigquery.Client(PROJECT) as client:
        # BigQuery's state cannot be copied as files, so the release's commit is made again, under its id.
        region = client.create_dataset(DATASET).location
        staging = client.create_table(bigquery.Table(f"{PROJECT}.{DATASET}.staging", stored["schema"]))
        assert client.insert_rows_json(staging, stored["rows"]) == []
        client.copy_table(staging, f"{DATASET}.{TABLE}", stored["job_id"], location=region).result()

        append(output, server, ["Q: new"], run_id="night-2", **options)
        repeated = append(output, server, run_id=RUN_ID, **options)

        assert repeated["status"] == "DONE"
        assert server.row_prompts == ["Q: new"]
        assert column(client.list_rows(f"{DATASET}.{TABLE}"), "model_output") == ["live Q: new", *STORED]
