import os
import subprocess
import sys

import pytest

from beam_llm.core.errors import ConfigurationError
from beam_llm.models import fetch_model
from tests.models.folders import MODULES, REPO, WEIGHTS, contents, fetch, options, resolve, write_model

INDEX = "model.safetensors.index.json"
SHARDS = {INDEX: {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}, "a.safetensors": b"a"}


def test_a_folder_is_served_in_place(folder, cache):
    model = resolve(folder)
    assert (model.config, model.is_local, model.has_chat_template) == ({"model_type": "llama"}, True, True)
    assert model.size_bytes == sum(map(len, contents(folder).values()))
    assert fetch(folder) == fetch(f"file://{folder}") == folder
    assert not cache.exists()


def test_a_folder_wins_over_a_hub_id(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    assert fetch(write_model(tmp_path / REPO).relative_to(tmp_path)) == tmp_path / REPO
    assert hub.requests == []


def test_identity_follows_the_weights_and_nothing_else(folder):
    before = resolve(folder)
    (folder / "README.md").write_text("notes")
    assert resolve(f"{folder}/../{folder.name}/").identity == before.identity
    os.utime(folder / WEIGHTS, ns=(1, 1))
    assert resolve(folder).identity != before.identity
    with pytest.raises(ConfigurationError, match="changed since the job was launched"):
        fetch_model(before, options(folder))


def test_identity_follows_the_pooling(tmp_path):
    folder = write_model(tmp_path / "m", MODULES)
    before = resolve(folder)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert resolve(folder).identity != before.identity


def test_a_worker_without_the_folder_is_told_to_stage(folder):
    model = resolve(folder)
    folder.rename(folder.with_name("elsewhere"))
    with pytest.raises(ConfigurationError, match="beam-llm stage"):
        fetch_model(model, options(folder))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"pytorch_model.bin": b"x", "m.gguf": b"x", "tf_model.h5": b"x", "onnx/config.json": {}}, [WEIGHTS]),
        ({WEIGHTS: None, "pytorch_model.bin": b"x", "training_args.bin": b"x"}, ["pytorch_model.bin"]),
        ({WEIGHTS: None, "model.pt": b"x", "optimizer.pt": b"x"}, ["model.pt"]),
        ({WEIGHTS: None, INDEX: SHARDS[INDEX], "pytorch_model.bin": b"x"}, ["pytorch_model.bin"]),
        (
            {WEIGHTS: None, **SHARDS, "b.safetensors": b"b", "consolidated.safetensors": b"x"},
            ["a.safetensors", "b.safetensors", INDEX],
        ),
        (
            {**MODULES, "2_Dense/.DS_Store": b"x", "2_Dense_old/config.json": {}, "onnx/config.json": {}},
            [*MODULES, WEIGHTS],
        ),
        ({**MODULES, "modules.json": None}, [WEIGHTS]),
        ({"modules.json": [{"path": "../original"}, {"path": None}, {}, 3]}, [WEIGHTS, "modules.json"]),
        (
            {"modeling.py": b"x", "LICENSE": b"x", "._model.safetensors": b"x"},
            ["LICENSE", WEIGHTS, "modeling.py"],
        ),
    ],
)
def test_only_files_that_vllm_loads_are_kept(tmp_path, changes, expected):
    names = [file.name for file in resolve(write_model(tmp_path / "m", changes)).files]
    assert names == sorted([*expected, "config.json", "tokenizer.json", "tokenizer_config.json"])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"tokenizer_config.json": {}}, False),
        ({"tokenizer_config.json": None}, False),
        ({"tokenizer_config.json": {}, "chat_template.jinja": b"{{ messages }}"}, True),
    ],
)
def test_a_chat_template_is_found_in_either_place(tmp_path, changes, expected):
    assert resolve(write_model(tmp_path / "m", changes)).has_chat_template is expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": None, "step-9/config.json": {}}, 'Did you mean its folder "step-9"'),
        ({"config.json": None, "adapter_config.json": {}}, "adapter with no adapter_model"),
        ({"config.json": b"{"}, "config.json that is not JSON"),
        ({"modules.json": {}}, "modules.json that is not a JSON array"),
        ({"config.json": []}, "not a JSON object"),
        ({WEIGHTS: None, "model.gguf": b"x"}, "no weights that vLLM loads.*model.gguf"),
        ({WEIGHTS: b""}, "empty model.safetensors"),
        ({WEIGHTS: b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        (SHARDS, "index names: b.safetensors"),
        ({INDEX: {}}, "no weight_map"),
        ({INDEX: {"weight_map": {"x": f"../original/{WEIGHTS}"}}}, "index names: ../original"),
    ],
)
def test_what_is_not_a_model_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigurationError, match=message):
        resolve(write_model(tmp_path / "m", changes))


@pytest.mark.parametrize(
    ("name", "message"),
    [("nothing", "does not exist"), ("empty", "empty"), (f"original/{WEIGHTS}", "is a file")],
)
def test_what_is_not_a_full_folder_is_refused(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ConfigurationError, match=message):
        resolve(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        (None, {"revision": "main"}),
        (None, {"model_alias": "a"}),
        (None, {"download_workers": 2}),
        (None, {"model_cache_dir": "cache"}),
        (REPO, {"model_version": 1}),
        ("gs://test-bucket/m", {"revision": "main"}),
        ("models:/m", {"revision": "main"}),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(folder, name, given):
    with pytest.raises(ConfigurationError, match=f"{next(iter(given))} would do nothing"):
        resolve(name or folder, **given)


def test_a_local_model_needs_no_heavy_import(folder):
    code = (
        "import sys; from tests.models.folders import fetch; fetch(sys.argv[1]);"
        "heavy = ['apache_beam', 'google.cloud.storage', 'huggingface_hub', 'mlflow'];"
        "print([name for name in heavy if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "[]\n"
