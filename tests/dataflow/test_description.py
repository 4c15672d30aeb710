"""The job that Beam really builds, without the service."""

import base64
import bz2
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pyarrow as pa
import pytest
from google.cloud import dataflow_v1beta3 as api
from google.cloud import secretmanager

from beam_llm import ConfigurationError
from beam_llm.core import storage
from beam_llm.dataflow.shapes import GPUS
from beam_llm.models import fetch_model, secrets
from tests.dataflow.support import IMAGE
from tests.models.folders import REPO, contents, options, resolve, write_model
from tests.support.hub import Hub

TOKEN = "hf_NeverInTheJobGraph0123456789"
SECRET = "projects/test-project/secrets/hf-token"
# The options, and then the machine, the workers, the accelerator, and the threads.
SHAPES = {
    "l4": ({"num_gpus": 8}, "g2-standard-4", 8, "nvidia-l4;count:1", 16),
    "t4": ({"concurrency": 3, "tensor_parallel_size": 2}, "n1-standard-16", 3, "nvidia-tesla-t4;count:2", 16),
    "a100": ({"num_gpus": 8, "tensor_parallel_size": 4}, "a2-highgpu-4g", 2, "nvidia-tesla-a100;count:4", 16),
    "a100-80gb": ({}, "a2-ultragpu-1g", 1, "nvidia-a100-80gb;count:1", 16),
    "h100": ({"num_gpus": 16, "tensor_parallel_size": 2}, "a3-highgpu-8g", 2, "nvidia-h100-80gb;count:8", 1),
    "h100-mega": ({"concurrency": 8}, "a3-megagpu-8g", 1, "nvidia-h100-mega-80gb;count:8", 1),
    "rtx-pro-6000": ({"num_gpus": 2}, "g4-standard-48", 2, "nvidia-rtx-pro-6000;count:1", 16),
}


@pytest.fixture
def vault(monkeypatch):
    """Secret Manager on loopback. Gives its versions by name."""
    versions = {f"{SECRET}/versions/latest": f"{TOKEN}\n".encode()}

    def access(request, context):
        if request.name not in versions:
            context.abort(grpc.StatusCode.NOT_FOUND, "Secret not found")
        return secretmanager.AccessSecretVersionResponse(payload={"data": versions[request.name]})

    handler = grpc.unary_unary_rpc_method_handler(
        access,
        secretmanager.AccessSecretVersionRequest.deserialize,
        secretmanager.AccessSecretVersionResponse.serialize,
    )
    name = "google.cloud.secretmanager.v1.SecretManagerService"
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(name, {"AccessSecretVersion": handler})]
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    monkeypatch.setattr(secretmanager.SecretManagerServiceClient, "_DEFAULT_ENDPOINT_TEMPLATE", address)
    server.start()
    yield versions
    server.stop(None)


@pytest.fixture
def gated(tmp_path, monkeypatch):
    """The folder of the gated model `REPO`."""
    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path / "home"))
    folder = write_model(tmp_path / "gated")
    with Hub() as hub:
        hub.add(REPO, folder, token=TOKEN)
        hub.use(monkeypatch, tmp_path)
        yield folder


def unpacked(data):
    """`data`, and every pickle that Beam compressed and encoded into it."""
    parts = [data]
    for text in re.findall(rb"(?:QlpoO|eN)[A-Za-z0-9+/]{40,}", data):
        raw = base64.b64decode(text[: len(text) - (len(text) % 4 == 1)] + b"==")
        with suppress(OSError, zlib.error):
            parts.append(
                (bz2.BZ2Decompressor() if raw.startswith(b"BZ") else zlib.decompressobj()).decompress(raw)
            )
    return b"\n".join(parts)


@pytest.mark.parametrize("gpu_type", GPUS)
def test_each_gpu_gets_its_machines_and_no_secret(gpu_type, cloud, vault, gated, monkeypatch, caplog):
    asked, machine, workers, accelerator, threads = SHAPES[gpu_type]
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    caplog.set_level("INFO")
    job = cloud.describe(gpu_type=gpu_type, model_name=REPO, hf_token_secret=SECRET, **asked)

    (pool,) = job.environment.worker_pools
    assert job.type_ == api.JobType.JOB_TYPE_BATCH
    assert (pool.machine_type, pool.num_workers, pool.num_threads_per_worker) == (machine, workers, threads)
    assert pool.autoscaling_settings.algorithm == api.AutoscalingAlgorithm.AUTOSCALING_ALGORITHM_NONE
    assert pool.disk_size_gb == 80
    assert {image.container_image for image in pool.sdk_harness_container_images} == {IMAGE}
    assert job.environment.service_options == [
        f"worker_accelerator=type:{accelerator};install-nvidia-driver:latest"
    ]
    several = {"use_multiple_sdk_containers", "use_sibling_sdk_workers"}
    chosen = {each for each in job.environment.experiments if "sdk" in each}
    assert chosen == (several if threads == 1 else {"no_use_multiple_sdk_containers"})
    assert "use_runner_v2" in job.environment.experiments

    written = {path.rpartition("/")[2]: unpacked(data) for path, data in cloud.written().items()}
    assert b"HubCommit" in written["pipeline.pb"] and SECRET.encode() in written["pipeline.pb"]
    assert [name for name, data in written.items() if TOKEN.encode() in data] == []
    assert TOKEN not in caplog.text


def test_explicit_beam_options_win_and_lists_are_joined(cloud):
    own = {"machine_type": "g2-standard-48", "disk_size_gb": 500, "number_of_worker_harness_threads": 5}
    lists = {"experiments": ["mine"], "dataflow_service_options": ["also_mine"]}
    job = cloud.describe({**own, **lists, "num_workers": 3, "worker_zone": "us-central1-b"}, reservation=True)
    (pool,) = job.environment.worker_pools
    assert (pool.machine_type, pool.disk_size_gb, pool.num_threads_per_worker) == tuple(own.values())
    assert (pool.num_workers, job.environment.worker_zone) == (3, "us-central1-b")
    assert job.environment.service_options == [
        "also_mine",
        "worker_accelerator=type:nvidia-l4;count:4;install-nvidia-driver:latest",
        "automatically_use_created_reservation",
    ]
    assert "mine" in job.environment.experiments
    assert lists == {"experiments": ["mine"], "dataflow_service_options": ["also_mine"]}


@pytest.mark.parametrize(
    ("changes", "beam", "message"),
    [
        ({"input_source": "data/in.csv"}, {}, "input_source: .* this machine.*gs://BUCKET/in.csv"),
        ({"input_source": pa.table({"prompt": ["a"]})}, {}, "in memory is for local jobs"),
        ({"output_table": "delta:out/triage/"}, {}, "as in delta:gs://BUCKET/triage"),
        ({"checkpoint_path": "file:///tmp/kept"}, {}, "checkpoint_path: .* this machine"),
        ({"report": "report.json"}, {}, "report: .* this machine"),
        ({"model_name": "./model"}, {}, "beam-llm stage ./model gs://"),
        ({"endpoint": "http://127.0.0.1:8000/v1"}, {}, "is the worker"),
        ({"env_vars": {"HF_TOKEN": TOKEN}}, {}, "HF_TOKEN would be stored.*hf_token_secret"),
        ({"hf_token_secret": TOKEN}, {}, "never the token"),
        ({"hf_token_secret": SECRET}, {}, "hf_token_secret would do nothing"),
        ({"gpu_type": "h200"}, {}, "gpu_type: .*'h100'"),
        ({"gpu_type": "h100"}, {}, "num_gpus=8, or flex_start"),
        ({"window_secs": 5}, {}, "window_secs would do nothing"),
        ({"flex_start": True, "reservation": True}, {}, "exclude each other"),
        ({"flex_start": True, "input_source": "projects/test-project/topics/in"}, {}, "is for batch jobs"),
        ({"reservation": True}, {}, "worker_zone"),
        ({"runner": "DirectRunner", "num_gpus": 2}, {}, "num_gpus would do nothing unless runner"),
        ({"runner": "FlinkRunner", "template": "gs://b/t.json"}, {}, "template would do nothing"),
        ({"endpoint": "http://server/v1", "gpu_type": "l4"}, {}, "gpu_type would do nothing with endpoint"),
        ({}, {"sdk_container_image": None}, "lacks vLLM.*sdk_container_image"),
        ({}, {"project": None, "region": None}, "needs project and region"),
        ({}, {"temp_location": "/tmp/beam"}, "temp_location, as in gs://"),
        ({}, {"update": True}, "Give that job's name in job_name"),
        ({}, {"job_name": "My Job"}, "Invalid job_name"),
    ],
)
def test_what_could_only_fail_there_is_refused_here(changes, beam, message, cloud):
    with pytest.raises(ConfigurationError, match=message) as refusal:
        cloud.describe(beam, **changes)
    assert TOKEN not in str(refusal.value)
    assert storage.files_under(cloud.root) == []


def test_a_model_that_opens_only_to_this_machine_is_refused(cloud, gated, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(ConfigurationError, match=r"which workers do not get.*hf_token_secret"):
        cloud.describe(model_name=REPO)


def test_a_worker_reads_the_token_for_itself(vault, gated):
    model = resolve(hf_token_secret=SECRET)
    secrets.read_token.cache_clear()
    versions = dict(vault)
    vault.clear()
    with pytest.raises(ConfigurationError, match=r"cannot read .*hf-token/versions/latest.*secretAccessor"):
        fetch_model(model, options())
    vault.update(versions)
    assert contents(fetch_model(model, options())) == contents(gated)


def test_a_secret_that_holds_more_than_the_token_is_not_quoted(vault, gated):
    vault[f"{SECRET}/versions/2"] = f"{TOKEN}\nand a comment".encode()
    with pytest.raises(ConfigurationError, match="must hold the token alone") as refusal:
        resolve(hf_token_secret=f"{SECRET}/versions/2")
    assert TOKEN not in str(refusal.value)
