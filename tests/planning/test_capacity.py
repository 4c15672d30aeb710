import pytest
from aiohttp import web

import beam_llm
from beam_llm import ConfigurationError
from beam_llm.core.options import EngineOptions
from beam_llm.models import resolve_model
from beam_llm.planning.capacity import find_capacity
from tests.planning.support import CONFIG, CONTEXT_FIRST, questions, word_model
from tests.support.stand_in import MAX_MODEL_LEN, MODEL, StandIn

# 8 layers of keys and values, for 2 heads of 64 numbers.
TOKEN_NUMBERS = 8 * 2 * 2 * 64


def capacity(model, gpu_type=None, **given):
    options = EngineOptions.parse(model_name=model, **given)
    return find_capacity(options, resolve_model(options), gpu_type)


class Reporting(StandIn):
    labels = 'block_size="4",enable_prefix_caching="True",kv_cache_size_tokens="80",num_gpu_blocks="None"'

    async def _metrics(self, request):
        return web.Response(
            text=f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{self.labels}}} 1.0\n"
        )


def plan_on(server, name=MODEL):
    return beam_llm.plan(questions(), name, endpoint=server.url, prompt_template=CONTEXT_FIRST)


def test_a_cpu_has_the_blocks_and_the_space_that_the_engine_gives_it(model):
    cache, max_model_len, *_ = capacity(model, dtype="float32", env_vars={"VLLM_CPU_KVCACHE_SPACE": "2"})
    assert (cache.block_size, cache.blocks) == (32, 2 * 2**30 // (TOKEN_NUMBERS * 4) // 32)
    assert cache.basis == "assuming 2.0 GiB on this machine's CPU, at 8 KiB a token"
    assert max_model_len == 4096


def test_a_gpus_cache_is_what_its_memory_leaves(model):
    cache = capacity(model, "l4").cache
    assert cache.block_size == 16
    assert cache.blocks * 16 * TOKEN_NUMBERS * 2 == pytest.approx(24e9 * 0.85 - 1.5 * 2**30, rel=0.001)
    assert "1 x l4" in cache.basis
    assert capacity(model, "l4", kv_cache_dtype="fp8").cache.blocks == pytest.approx(2 * cache.blocks, abs=1)
    assert capacity(model, "l4", tensor_parallel_size=2).cache.blocks == pytest.approx(
        2 * cache.blocks, rel=0.001
    )
    assert capacity(model, "h100").cache.blocks > 3 * cache.blocks


def test_a_multimodal_models_text_config_counts(model, tmp_path):
    nested = word_model(tmp_path / "nested", {"config.json": {"model_type": "x", "text_config": CONFIG}})
    assert capacity(str(nested), "l4").cache.basis == capacity(model, "l4").cache.basis


def test_server_flags_win(model):
    flags = {"block_size": 64, "--num-gpu-blocks-override": "10"}
    cache, max_model_len, *_ = capacity(model, vllm_server_kwargs=flags)
    assert (cache.block_size, cache.blocks, max_model_len) == (64, 10, 640)
    assert capacity(model, vllm_server_kwargs={"max-model-len": "2K"}).max_model_len == 2048


def test_with_caching_off_every_token_is_computed(plan):
    result = plan(questions(), vllm_server_kwargs={"enable-prefix-caching": False})
    assert result.planned_tokens == result.prompt_tokens > result.floor_tokens


def test_a_wrong_flag_is_named(model):
    with pytest.raises(ConfigurationError, match="block-size is not a number"):
        capacity(model, vllm_server_kwargs={"block-size": "large"})


def test_an_endpoint_tells_its_cache_its_length_and_its_folder(model):
    with Reporting() as server:
        server.root = model
        result = plan_on(server)
    assert (result.cache.block_size, result.cache.blocks, result.max_model_len) == (4, 20, MAX_MODEL_LEN)
    assert result.planned_tokens == 750
    assert server.requests == []


def test_an_endpoint_that_tells_little_has_its_cache_assumed_and_its_name_looked_up(model, hub):
    hub.add("acme/words", model)
    with StandIn("acme/words") as server:
        server.root = f"{model}/only/on/the/server"
        result = plan_on(server, "acme/words")
    assert result.cache.basis.startswith("assuming")
    assert result.spread.longest == 47


def test_an_endpoints_model_that_cannot_be_found_names_the_cure():
    with StandIn() as server, pytest.raises(ConfigurationError, match=r"tokenizer.*Leave endpoint out"):
        plan_on(server)
