"""A job whose every part is on the emulators, and ways to look at what Beam makes of it."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from google.cloud import dataflow_v1beta3 as api

from beam_llm import run_inference
from beam_llm.core import storage
from beam_llm.dataflow import service
from tests.dataflow.project import REGISTRY, Project
from tests.dataflow.server import REGION, Dataflow
from tests.models.folders import write_model
from tests.support.google import BUCKET, PROJECT

IMAGE = f"{REGISTRY}/{PROJECT}/beam-llm/worker:1"


@dataclass
class Cloud:
    root: str
    job: dict
    beam: dict

    def launch(self, beam=None, **options):
        beam = {name: value for name, value in (self.beam | (beam or {})).items() if value is not None}
        return run_inference(**self.job | {"runner": "DataflowRunner"} | options, pipeline_options=beam)

    def describe(self, beam=None, **options):
        """The job that Beam would send."""
        self.launch({"template_location": f"{self.root}/job.json", **(beam or {})}, **options)
        return self.described()

    def described(self):
        return api.Job.from_json(storage.read(f"{self.root}/job.json"))

    def flags(self, **changes):
        given = self.job | self.beam | {"runner": "DataflowRunner"} | changes
        return [f"--{name}={value}" for name, value in given.items() if value is not None]

    def written(self):
        """The content of all that the launch has put in the bucket."""
        return {file.path: storage.read(file.path) for file in storage.files_under(self.root)}


@pytest.fixture(scope="session")
def shared_inputs(gcs_emulator, tmp_path_factory):
    root = f"gs://{BUCKET}/{uuid.uuid4().hex[:12]}"
    for file in Path(write_model(tmp_path_factory.mktemp("model"))).iterdir():
        storage.write(f"{root}/model/{file.name}", file.read_bytes())
    storage.write(
        f"{root}/in.jsonl", "".join(json.dumps({"prompt": f"q{n}"}) + "\n" for n in range(3)).encode()
    )
    return {"input_source": f"{root}/in.jsonl", "model_name": f"{root}/model"}


@pytest.fixture
def project(monkeypatch):
    with Project() as server:
        monkeypatch.setenv("BEAM_LLM_TEST_GOOGLE_APIS", server.address)
        yield server
    assert server.problems == []


@pytest.fixture
def cloud(shared_inputs, gcs, project, tmp_path, monkeypatch):
    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path / "home"))
    beam = {
        "project": PROJECT,
        "region": REGION,
        "temp_location": f"{gcs}/temp",
        "sdk_container_image": IMAGE,
    }
    return Cloud(gcs, {**shared_inputs, "output_table": f"{gcs}/out.jsonl"}, beam)


@pytest.fixture
def dataflow(cloud, monkeypatch):
    """The service, at which `cloud` now points. Retries do not wait."""
    monkeypatch.setattr(service, "RETRY_SECS", {"initial": 0.001, "maximum": 0.001, "timeout": 30})
    with Dataflow() as server:
        cloud.beam["dataflow_endpoint"] = server.url
        yield server
