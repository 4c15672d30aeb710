"""A job on two worker processes that share nothing but the emulators, each with a real vLLM of its own."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm.batching.ranges import RANGE_ROWS
from beam_llm.core import storage
from benchmarks.small_model import ENGINE_OPTIONS, write_small_model
from tests.real.conftest import smol_folder, vllm  # noqa: F401
from tests.support.engines import wait_until
from tests.support.jobs import COMMAND, flags, read_delta

ROWS = 3 * RANGE_ROWS
WORKER = """#!/bin/sh
machine=$(mktemp -d "{fleet}/machine-XXXX")
mkdir "$machine/home" "$machine/work"
export HOME="$machine/home" BEAM_LLM_HOME="$machine/home/beam-llm" TMPDIR=$(mktemp -d)
ln -s "$TMPDIR" "$machine/tmp"  # vLLM's sockets need a short path.
cd "$machine/work" && exec "{python}" -m apache_beam.runners.worker.sdk_worker_main
"""
FORMATTER = """
import os

def label(row, response) -> str:
    import shouting

    return f"{shouting.shout(row['prompt'])} on {os.environ['HOME']}"
"""


@pytest.fixture
def launch(tmp_path, gcs, vllm, smol_folder, monkeypatch):  # noqa: F811
    """Starts the command from a folder with the user's code, which no worker has on its path."""
    for file in write_small_model(tmp_path / "model", smol_folder).iterdir():
        storage.write(f"{gcs}/model/{file.name}", file.read_bytes())
    for shard in range(3):
        ids = range(shard, ROWS, 3)
        table = pa.table({"id": ids, "prompt": [f"Topic {id_ % 20}. Question {id_}?" for id_ in ids]})
        pq.write_table(table, data := io.BytesIO(), row_group_size=1000)
        storage.write(f"{gcs}/in/part-{shard}.parquet", data.getvalue())
    (project := tmp_path / "project").mkdir()
    (project / "labels.py").write_text(FORMATTER)
    (project / "shouting.py").write_text("def shout(text):\n    return text.upper()\n")
    (worker := tmp_path / "worker").write_text(WORKER.format(fleet=tmp_path, python=sys.executable))
    worker.chmod(0o755)
    monkeypatch.setenv("FLEET_WORKER", str(worker))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    options = {
        "input": f"{gcs}/in",
        "model": f"{gcs}/model",
        "output_formatter": "labels:label",
        "table_operation": "append",
        "max_new_tokens": 1,
        "vllm_executable": vllm,
        **ENGINE_OPTIONS,
        "report": f"{gcs}/report.json",
        "temp_location": f"{gcs}/temp",
        "runner": "tests.support.fleet.FleetRunner",
        "direct_num_workers": 2,
    }
    started = []

    def start(**more):
        with (tmp_path / "log").open("a") as log:
            command = [COMMAND, "run", *flags(**options, **more)]
            started.append(subprocess.Popen(command, cwd=project, stdout=log, stderr=log, process_group=0))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", ["delta", "bigquery"])
def test_a_killed_fleet_resumes_and_commits_every_row_once(kind, launch, gcs, tmp_path, request):
    bigquery = request.getfixturevalue("bigquery") if kind == "bigquery" else None
    output = bigquery.location("out") if bigquery else f"delta:{gcs}/out"

    def stored():
        files = storage.files_under(f"{gcs}/temp/beam-llm-checkpoints")
        return [file.path for file in files if file.path.endswith(".parquet")]

    first = launch(output=output)
    wait_until(lambda: first.poll() is not None or stored(), secs=600)
    assert first.poll() is None, (tmp_path / "log").read_text()
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    saved = sum(pq.read_metadata(io.BytesIO(storage.read(path))).num_rows for path in stored())
    assert 0 < saved < ROWS / 2

    assert launch(output=output).wait() == 0, (tmp_path / "log").read_text()

    report = json.loads(storage.read(f"{gcs}/report.json"))
    assert (report["reused_rows"], report["requests"], report["error_rows"]) == (saved, ROWS - saved, 0)
    rows = bigquery.rows("out") if bigquery else read_delta(f"{gcs}/out")
    assert sorted(row["id"] for row in rows) == list(range(ROWS))
    answers = [(row, *row["model_output"].split(" on ")) for row in rows]
    assert all(text == row["prompt"].upper() for row, text, _ in answers)
    homes = {home for _, _, home in answers}
    assert len(homes) == 2
    for home in homes:  # Each downloaded the model, and ran an engine.
        (machine,) = tmp_path.glob(home.split("/")[-2])
        assert list(machine.glob("home/beam-llm/models/**/model.safetensors"))
        assert list((machine / "tmp").glob("beam-llm-*/*/vllm-0.log"))
    assert stored() == []
