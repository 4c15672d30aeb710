"""Files, Delta tables, checkpoints and models on SeaweedFS, which checks each request's signature."""

import contextlib
import io
import json
import math
import os
import signal
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import cloudpickle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from deltalake import DeltaTable, write_deltalake

from beam_llm import ConfigurationError, run_inference
from beam_llm.connectors.delta import DeltaSink, DeltaSource
from beam_llm.connectors.files import FileSink, FileSource
from beam_llm.core import storage
from beam_llm.core.stores import s3 as s3_store
from beam_llm.job.beam_options import configure_file_systems
from beam_llm.job.submit import Submission
from tests.connectors.delta import support as delta
from tests.connectors.files import test_sink as files
from tests.connectors.files.helpers import new_write, rows_of, save, values
from tests.core.test_storage import check_conditional_writes
from tests.models.folders import contents, fetch, write_model
from tests.slow.seaweed import WEED
from tests.support.engines import wait_until
from tests.support.jobs import read_delta, run_job, start_command
from tests.support.ports import listens
from tests.support.stand_in import MODEL, answer_to

BUCKET, KEY, SECRET = "test-bucket", "test-key", "test-secret-key"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    """The variables that lead to the running server, and boto3's own client."""
    folder = tmp_path_factory.mktemp("seaweed")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in PORTS
        }
    flags = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
        **ports,
    }
    flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 32}
    flags |= {"volume.minFreeSpace": 0, "s3.port.iceberg": 0}
    url = f"http://127.0.0.1:{ports['s3.port']}"
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BotoCoreError, ClientError):
            if listens(ports["s3.port"]):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                return client.put_object(Bucket=BUCKET, Key="ready", Body=b"x")
        return None

    command = [WEED, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(is_ready)
            yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}, client
        finally:
            process.kill()


@pytest.fixture
def s3(seaweed, monkeypatch):
    """An `s3://bucket/prefix` that holds nothing yet."""
    for name, value in {**seaweed[0], "AWS_ALLOW_HTTP": "true", "AWS_REGION": "us-east-1"}.items():
        monkeypatch.setenv(name, value)
    yield f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"
    configure_file_systems({})


def test_a_killed_job_resumes_from_its_checkpoint_there(s3, seaweed, server):
    client, prefix = seaweed[1], s3.rpartition("/")[2]
    prompts = [f"row {number:03}" for number in range(200)]
    pq.write_table(pa.table({"prompt": prompts[:100]}), data := io.BytesIO(), row_group_size=30)
    client.put_object(Bucket=BUCKET, Key=f"{prefix}/in/a b+1.parquet", Body=data.getvalue())
    pq.write_table(pa.table({"prompt": prompts[100:]}), data := io.BytesIO())
    client.put_object(Bucket=BUCKET, Key=f"{prefix}/in/deep/é.parquet", Body=data.getvalue())
    options = {"input_source": f"{s3}/in", "output_table": f"{s3}/out.jsonl", "model_name": MODEL}
    options |= {"endpoint": server.url, "checkpoint_path": f"{s3}/kept", "table_operation": "append"}

    def stored():
        found = storage.files_under(f"{s3}/kept/v1/answers")
        return sum(pq.read_metadata(io.BytesIO(storage.read(file.path))).num_rows for file in found)

    server.quota = 120
    with start_command("run", **options) as job:
        wait_until(lambda: job.poll() is not None or stored() == 120)
        assert job.poll() is None, job.stderr.read()
        os.killpg(job.pid, signal.SIGKILL)
    assert not storage.exists(f"{s3}/out.jsonl")
    server.quota = math.inf
    server.requests.clear()
    report = run_job(**options)

    assert (report["reused_rows"], len(server.requests)) == (120, 80)
    lines = client.get_object(Bucket=BUCKET, Key=f"{prefix}/out.jsonl")["Body"].read().splitlines()
    rows = sorted((row["prompt"], row["model_output"]) for row in map(json.loads, lines))
    assert rows == [(prompt, answer_to(prompt)) for prompt in prompts]


def test_delta_to_delta_and_to_partitions_with_no_key_in_the_graph(s3, server, monkeypatch):
    write_deltalake(f"{s3}/in", pa.table({"prompt": ["a", "b"], "team": ["x y", "z"]}), partition_by=["team"])
    submit, graphs = Submission.submit, []
    monkeypatch.setattr(
        Submission, "submit", lambda job: graphs.append(cloudpickle.dumps(job)) or submit(job)
    )
    options = {
        "endpoint": server.url,
        "partition_by": "team",
        "pipeline_options": {"temp_location": f"{s3}/temp"},
    }

    for _ in range(2):
        run_job(f"delta:{s3}/in", f"delta:{s3}/out", table_operation="append", **options)
    run_job(f"delta:{s3}/in", f"{s3}/folders", **options)

    expected = [("x y", answer_to("a")), ("z", answer_to("b"))]
    assert sorted((row["team"], row["model_output"]) for row in read_delta(f"{s3}/out")) == sorted(
        expected * 2
    )
    assert [
        (row["team"], row["model_output"]) for row in values(rows_of(FileSource(f"{s3}/folders")))
    ] == expected
    assert not storage.has_files(f"{s3}/temp")
    assert SECRET not in str(graphs)


@pytest.mark.parametrize("output", ["delta:{}/out", "{}/out.parquet"])
def test_a_merge_sends_only_what_is_new(s3, server, output):
    for prompts in ("ab", "acd"):
        rows = [{"id": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
        run = run_inference(
            rows, MODEL, output.format(s3), endpoint=server.url, table_operation="merge", pk_column="id"
        )

    assert sorted(server.prompts) == list("abcd")
    assert run.to_arrow()["model_output"].to_pylist() == list(map(answer_to, "acd"))


def test_delta_writers_that_race_all_land(s3):
    def append(number):
        delta.write_rows(DeltaSink(s3), delta.new_write(), delta.numbered(number, number + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(6)))
    assert (DeltaTable(s3).version(), delta.table_rows(s3)) == (5, delta.numbered(0, 6))


@pytest.mark.parametrize("name", ["out.csv", "out-*.csv"])
def test_file_commits_take_turns(s3, name):
    files.test_concurrent_commits_take_turns(s3, name)
    files.test_rows_appear_at_the_commit_which_can_be_repeated(f"{s3}/other", name, "append")


def test_a_second_writer_is_never_overwritten(s3, monkeypatch):
    check_conditional_writes(s3)
    files.test_an_append_never_replaces_what_another_program_has_just_written(s3, monkeypatch)


def test_a_large_file_is_appended_to_in_parts(s3, monkeypatch):
    monkeypatch.setattr(s3_store, "_COPY_PART_BYTES", 6 << 20)
    storage.write(path := f"{s3}/out.csv", old := b"id\n" + os.urandom(9 << 20).hex().encode() + b"\n")
    save(path, files.IDS, files.ids("new"), operation="append")
    assert storage.read(path) == old + b"new\n"


def test_a_server_that_ignores_conditions_gets_a_warning(s3, monkeypatch, caplog):
    FileSink(f"{s3}/out.csv").check(new_write(files.IDS))
    assert "conditional" not in caplog.text
    monkeypatch.setattr(s3_store, "_condition", lambda tag: {})
    DeltaSink(s3).check(delta.new_write())
    assert "ignores conditional writes" in caplog.text
    assert not storage.has_files(s3)


def test_a_model_is_fetched(s3, tmp_path):
    for name, data in (stored := contents(write_model(tmp_path))).items():
        storage.write(f"{s3}/{name}", data)
    assert contents(fetch(s3)) == stored


def test_beams_options_reach_the_delta_log_too(s3, seaweed, monkeypatch):
    write_deltalake(s3, pa.table({"n": [1]}))
    for name in (*seaweed[0], "AWS_ALLOW_HTTP", "AWS_REGION"):
        monkeypatch.delenv(name)
    url = seaweed[0]["AWS_ENDPOINT_URL"]
    configure_file_systems({"s3_endpoint_url": url, "s3_access_key_id": KEY, "s3_secret_access_key": SECRET})
    assert values(rows_of(DeltaSource(s3))) == [{"n": 1}]


def test_a_wrong_bucket_or_key_is_refused_at_launch(s3, monkeypatch):
    with pytest.raises(ConfigurationError, match="NoSuchBucket"):
        FileSource("s3://no-such-bucket/in.csv")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    openers = [FileSource, DeltaSource, fetch, lambda path: FileSink(path).check(new_write(files.IDS))]
    for open_ in openers:
        with pytest.raises(ConfigurationError, match="Check the path and your access") as refusal:
            open_(f"{s3}/table.csv")
        assert "wrong-secret" not in str(refusal.value)
