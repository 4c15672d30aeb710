import json
import pickle
import sys
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_llm.core.errors import ConfigurationError
from beam_llm.models import fetch_model
from beam_llm.models.mlmodel import to_jinja, to_json_schema
from tests.models.folders import MODULES, REPO, contents, fetch, options, resolve, write_model
from tests.models.test_buckets import upload
from tests.support.registry import Registry, save_model


@pytest.fixture(scope="module")
def shared_registry(tmp_path_factory):
    return Registry(tmp_path_factory.mktemp("registry"))


@pytest.fixture
def registry(shared_registry, monkeypatch):
    shared_registry.use(monkeypatch)
    return shared_registry


@pytest.fixture
def name():
    return f"model-{uuid.uuid4().hex[:8]}"


def test_a_model_comes_with_its_template_and_schema_in_one_folder(registry, name, folder):
    registry.add(
        name, folder, prompt_template="Ticket: {prompt}", outputs={"team": "string", "urgent": "boolean"}
    )
    model = resolve(f"models:/{name}")
    assert model.identity.startswith(f"mlflow:{name}/1@")
    assert (model.prompt_template, model.has_chat_template, model.is_local) == (
        "Ticket: {{ prompt }}",
        True,
        True,
    )
    assert model.output_schema["properties"] == {"team": {"type": "string"}, "urgent": {"type": "boolean"}}
    assert contents(fetch_model(pickle.loads(pickle.dumps(model)), options(model.name))) == contents(folder)


def test_versions_and_aliases_pick_their_files(registry, name, tmp_path):
    folders = [write_model(tmp_path / str(seed), seed=seed) for seed in range(3)]
    for folder, alias in zip(folders, ["production", "champion", None], strict=True):
        registry.add(name, folder, alias=alias)
    for suffix, given_options, expected in [
        ("", {}, 0),
        ("", {"model_alias": "champion"}, 1),
        ("", {"model_version": "2"}, 1),
        ("", {"model_version": "latest"}, 2),
        ("@champion", {}, 1),
        ("/3", {}, 2),
    ]:
        assert contents(fetch(f"models:/{name}{suffix}", **given_options)) == contents(folders[expected])
    model = resolve(f"models:/{name}")
    assert (model.prompt_template, model.output_schema) == (None, None)


@pytest.mark.parametrize(
    ("suffix", "given_options", "message"),
    [
        ("", {}, r'no alias "production".*aliases: champion'),
        ("", {"model_alias": "champoin"}, 'Did you mean "champion"'),
        ("", {"model_version": 7}, "not found"),
        ("", {"model_version": 1, "model_alias": "champion"}, "exclude each other"),
        ("/1", {"model_alias": "champion"}, "would do nothing"),
        ("/Staging", {}, "expected models:/name"),
        ("-other", {}, "not found"),
        ("-other/latest", {}, "no version"),
    ],
)
def test_wrong_names_are_refused(registry, name, folder, suffix, given_options, message):
    registry.add(name, folder, alias="champion")
    with pytest.raises(ConfigurationError, match=message):
        resolve(f"models:/{name}{suffix}", **given_options)


def test_a_reference_to_the_hub_is_followed(registry, name, folder, hub):
    commit = hub.add(REPO, folder)
    flavor = {"source_model_name": REPO, "source_model_revision": commit}
    registry.add(name, None, prompt_template="{prompt}?", flavor=flavor)
    model = resolve(f"models:/{name}")
    assert model.identity == f"mlflow:{name}/1=hf:{REPO}@{commit}"
    assert (model.prompt_template, model.is_local) == ("{{ prompt }}?", False)
    assert contents(fetch(model.name)) == contents(folder)


@pytest.mark.parametrize("changes", [{}, MODULES], ids=["plain", "modules"])
def test_a_plain_folder_of_artifacts_serves(registry, name, tmp_path, changes):
    folder = write_model(tmp_path / "logged" / "artifacts" / "checkpoint", changes)
    registry.register(name, tmp_path / "logged")
    assert contents(fetch(f"models:/{name}")) == contents(folder)


class ArtifactHandler(SimpleHTTPRequestHandler):
    """The two reading calls of MLflow's artifact server."""

    def do_GET(self):
        url, root = urlsplit(self.path), Path(self.directory)
        if url.path != "/api/2.0/mlflow-artifacts/artifacts":
            self.path = url.path.removeprefix("/api/2.0/mlflow-artifacts/artifacts")
            super().do_GET()
            return
        found = (root / parse_qs(url.query)["path"][0]).glob("*")
        files = [{"path": p.name, "is_dir": p.is_dir(), "file_size": p.stat().st_size} for p in found]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"files": files}).encode())


@pytest.fixture(params=["bucket", "server"])
def remote_artifacts(request, folder, tmp_path):
    saved = save_model(tmp_path / "saved", folder)
    if request.param == "bucket":
        upload(saved, url := request.getfixturevalue("gcs"))
        yield url
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *a: ArtifactHandler(*a, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts/saved"
        server.shutdown()


def test_workers_read_remote_artifacts_without_the_registry(
    registry, name, folder, remote_artifacts, monkeypatch
):
    registry.register(name, remote_artifacts)
    model = resolve(f"models:/{name}")
    assert not model.is_local
    assert b"sqlite" not in pickle.dumps(model)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert contents(fetch_model(model, options(model.name))) == contents(folder)


def test_without_a_registry_none_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.delenv("MLFLOW_REGISTRY_URI", raising=False)
    with pytest.raises(ConfigurationError, match="MLFLOW_TRACKING_URI"):
        resolve("models:/m")
    assert not list(tmp_path.glob("ml*"))


def test_without_mlflow_the_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "beam_llm.models.registry", raising=False)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ConfigurationError, match="extra `mlflow`"):
        resolve("models:/m")


def render(template, **row):
    return jinja2.Template(to_jinja(template), undefined=jinja2.StrictUndefined).render(row)


@given(st.lists(st.text('{}%#-\r\n a\\"é'), min_size=2, max_size=4))
def test_a_stored_template_renders_as_str_format_does(texts):
    template = "{prompt}".join(text.replace("{", "{{").replace("}", "}}") for text in texts)
    assert render(template, prompt="X") == template.format(prompt="X")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ a }} and {{b}}", "1 and 2"),
        ('{a} as {"x": {"y": 1}}', '1 as {"x": {"y": 1}}'),
        ("{{ a }} {% for %} {{ a.__class__ }} {# c #}\n", "1 {% for %} {{ a.__class__ }} {# c #}\n"),
    ],
)
def test_only_column_names_are_filled_in(template, expected):
    assert render(template, a=1, b=2) == expected


def schema_of(outputs):
    from mlflow.models import ModelSignature

    return to_json_schema(ModelSignature(outputs=outputs).to_dict())


def test_nested_signatures_become_json_schema():
    from mlflow.types.schema import Array, ColSpec, Map, Object, Property, Schema

    item = Object([Property("n", "long"), Property("note", "string", required=False)])
    schema = schema_of(
        Schema([ColSpec(Array(item), "items"), ColSpec(Map("double"), "scores", required=False)])
    )
    assert schema["required"] == ["items"]
    assert schema["properties"]["scores"] == {"type": "object", "additionalProperties": {"type": "number"}}
    assert schema["properties"]["items"]["items"] == {
        "type": "object",
        "properties": {"n": {"type": "integer"}, "note": {"type": "string"}},
        "required": ["n"],
        "additionalProperties": False,
    }
    assert schema_of(Schema([ColSpec("boolean")])) == {"type": "boolean"}


def test_signatures_of_plain_text_give_no_schema():
    from mlflow.types import ColSpec, Schema, llm

    assert schema_of(Schema([ColSpec("string", "generated_text")])) is None
    assert schema_of(llm.CHAT_MODEL_OUTPUT_SCHEMA) is None
    assert schema_of(Schema([ColSpec("binary", "image"), ColSpec("long", "n")])) is None
