"""One engine, which serves all-MiniLM-L6-v2 from a Hub on loopback."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from benchmarks.servers import serve
from tests.real.support import EMBEDDER, on_loopback_hub
from tests.support.jobs import codes, read_delta, run_job

SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
TEXTS = [*SENTENCES, "Zürich 東京", *(f"Order {n} " + "was late and " * n for n in range(36))]
TOO_LONG = "word " * 300


def test_vectors_match_the_server_and_land_in_every_kind_of_table(vllm, bigquery, gcs, tmp_path):
    table = [{"prompt": text} for text in [*TEXTS, TOO_LONG]]
    with on_loopback_hub(tmp_path, EMBEDDER), serve(EMBEDDER, task="embed", vllm_executable=vllm) as server:
        job = {"model_name": EMBEDDER, "task": "embed", "checkpoint_path": tmp_path / "kept"}
        job |= {"vllm_executable": vllm, "env_vars": {"VLLM_SERVER_DEV_MODE": "1"}}
        report = run_job(table, tmp_path / "out.parquet", **job)
        run_job(table, f"delta:{tmp_path}/out", **job)
        run_job(table, bigquery.location("out"), **job, pipeline_options={"temp_location": f"{gcs}/temp"})
        run_job(table, tmp_path / "cut.parquet", **job, truncate_column="prompt")
        replies = [json.loads(server._ask("/v1/embeddings", {"model": EMBEDDER, "input": t})) for t in TEXTS]

    direct = np.array([reply["data"][0]["embedding"] for reply in replies])
    outputs = pq.read_table(tmp_path / "out.parquet").to_pylist(), read_delta(tmp_path / "out")
    for rows in (*outputs, bigquery.rows("out")):
        assert codes(rows) == {**dict.fromkeys(TEXTS), TOO_LONG: "prompt_too_long"}
        by_text = {row["prompt"]: row["model_output"] for row in rows}
        ours = np.array([by_text[text] for text in TEXTS])
        cosines = (ours * direct).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(direct, axis=1)
        assert ours.shape == (len(TEXTS), 384) and cosines.min() >= 0.9999
    # What Sentence Transformers gives. The server alone could be wrong, if it lacked the pooling folder.
    assert ours[1:3] @ ours[0] == pytest.approx([0.666, 0.105], abs=0.01)
    cut = pq.read_table(tmp_path / "cut.parquet").to_pylist()
    assert [(r["prompt"], len(r["model_output"])) for r in cut if r["model_output_truncated"]] == [
        (TOO_LONG, 384)
    ]
    assert report["prompt_tokens"] == sum(reply["usage"]["prompt_tokens"] for reply in replies)

    assert pa.schema(DeltaTable(tmp_path / "out").schema()).field("model_output").type == pa.list_(
        pa.float32()
    )
    field = bigquery.client.get_table(bigquery.table_id("out")).schema[1]
    assert (field.name, field.mode, field.field_type) == ("model_output", "REPEATED", "FLOAT")
