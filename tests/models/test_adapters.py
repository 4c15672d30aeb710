import pytest
from huggingface_hub import snapshot_download

from beam_llm import ConfigurationError
from beam_llm.models import fetch_model, stage_model
from beam_llm.models import hub as hub_store
from beam_llm.models.adapters import fetch_adapter, resolve_adapter
from tests.models.folders import contents, options, resolve, write_model
from tests.models.test_registry import registry, shared_registry  # noqa: F401
from tests.support.adapters import WEIGHTS, write_adapter
from tests.support.registry import save_model


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter")


def fetched(location):
    return contents(fetch_model(resolve_adapter(str(location), options()), options()))


def test_the_hub_gives_an_adapter_without_its_trainers_other_files(adapter, hub, tmp_path, monkeypatch):
    hub.add("acme/legal", older := write_adapter(tmp_path / "older", seed=1), revision="v1")
    needed = contents(adapter)
    hub.add("acme/legal", write_model(adapter, {"model.safetensors": None, "optimizer.pt": b"x"}))

    assert (fetched("acme/legal"), fetched("acme/legal@v1")) == (needed, contents(older))
    monkeypatch.setenv("HF_TOKEN", "mine")
    assert not resolve_adapter("acme/legal@v1", options()).source.needs_local_login()


def test_the_standard_cache_serves_an_adapter_offline(adapter, hub, monkeypatch):
    hub.add("acme/legal", adapter)
    snapshot_download("acme/legal", endpoint=hub.url)
    monkeypatch.setattr(hub_store.constants, "HF_HUB_OFFLINE", True)
    assert fetched("acme/legal") == contents(adapter)


def test_an_adapter_is_staged_as_a_model_is(adapter, gcs, tmp_path):
    stage_model(options(adapter), f"{gcs}/legal")
    assert fetched(f"{gcs}/legal") == contents(adapter)
    with pytest.raises(ConfigurationError, match="holds another model's files"):
        stage_model(options(write_adapter(tmp_path / "other", seed=1)), f"{gcs}/legal")


def test_a_registry_gives_the_adapter_and_not_its_base(adapter, registry, tmp_path):  # noqa: F811
    flavor = {"peft_adaptor": "peft", "source_model_name": "acme/tiny", "source_model_revision": "main"}
    write_adapter(save_model(logged := tmp_path / "logged", None, flavor=flavor) / "peft")
    registry.register("legal", logged)
    registry.register("plain", adapter)
    assert fetched("models:/legal") == fetched("models:/plain/1") == contents(adapter)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "IA3"}, "applies only LoRA"),
        ({"use_dora": True, "bias": "all"}, "sets use_dora and bias"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"r": "8"}, "needs r, lora_alpha"),
        ({"rank_pattern": {"q_proj": 1024}}, "rank 1024, and vLLM takes at most 512"),
    ],
)
def test_what_vllm_cannot_apply_is_refused_at_launch(tmp_path, config, message):
    with pytest.raises(ConfigurationError, match=message):
        fetched(write_adapter(tmp_path / "adapter", **config))


def test_a_model_or_a_trainers_folder_is_no_adapter(folder, adapter):
    with pytest.raises(ConfigurationError, match="holds a whole model"):
        fetched(folder)
    write_adapter(adapter / "run" / "checkpoint-9")
    with pytest.raises(ConfigurationError, match='Did you mean its folder "checkpoint-9"'):
        fetched(adapter / "run")
    assert not resolve(write_adapter(folder)).is_adapter, "a merged model may keep its adapter"


def test_the_weights_must_be_for_a_model_of_this_width(tmp_path):
    base = resolve(write_model(tmp_path / "base", {"config.json": {"text_config": {"hidden_size": 16}}}))

    def fetch(folder):
        return fetch_adapter(resolve_adapter(str(folder), options()), base, options(), lambda *_: None)

    fitting = write_adapter(tmp_path / "fitting", width=16)
    assert fetch(fitting) == fitting
    with pytest.raises(ConfigurationError, match=r"hidden size is 8, .* is 16\. Give acme/small as"):
        fetch(write_adapter(tmp_path / "narrow", base_model_name_or_path="acme/small"))
    (fitting / WEIGHTS).write_bytes(b"<html>Sign in</html>")
    with pytest.raises(ConfigurationError, match="is not a safetensors file"):
        fetch(fitting)
