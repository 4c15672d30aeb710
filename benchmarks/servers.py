"""Starts vLLM as a job would, and reads from vLLM's own counters how much work it did."""

import asyncio
import functools
import json
import re
import urllib.request
from contextlib import closing, contextmanager

from beam_llm.core.options import EngineOptions
from beam_llm.engine.encoder import Encoder
from beam_llm.engine.managed import ManagedServers
from beam_llm.engine.spec import EngineSpec


@contextmanager
def serve(model_name, env_vars=None, **options):
    """A running `Server`. Two with the same arguments are one server."""
    env_vars = {**(env_vars or {}), "VLLM_SERVER_DEV_MODE": "1"}  # For /reset_prefix_cache.
    with _managed(model_name=model_name, env_vars=env_vars, **options) as servers:
        yield Server(asyncio.run(servers.address(0)).base_url, servers._spec.options.model_name)


def engine_settings(model_name, **options):
    """The flags, the model among them, and the environment with which a job would start vLLM."""
    with _managed(model_name=model_name, **options) as servers:
        _program, _serve, *flags = servers._command.arguments
        return ["--model", *flags], servers._command.environments[0]


def tokenizer(model_name, **options):
    """A function from a text to its token ids."""
    spec = _spec(model_name=model_name, **options)
    return functools.partial(Encoder(spec, spec.model, "completions").encode, fields={})


def _spec(task=None, **options):
    return EngineSpec.resolve(EngineOptions.parse(**options), task or "completions")


def _managed(**options):
    spec = _spec(**options)
    return closing(ManagedServers(spec, spec.model))


class Server:
    def __init__(self, url, model_name):
        self.url = url
        self.model_name = model_name

    def computed_tokens(self):
        return self._counter(r'vllm:prompt_tokens_by_source_total\{[^}]*source="local_compute"[^}]*\}')

    def generated_tokens(self):
        return self._counter(r"vllm:generation_tokens_total\{[^}]*\}")

    def running_requests(self):
        return self._counter(r"vllm:num_requests_running\{[^}]*\}")

    def block_size(self):
        return int(re.search(r'vllm:cache_config_info.*[{,]block_size="(\d+)"', self._ask("/metrics"))[1])

    def reset_cache(self):
        self._ask("/reset_prefix_cache", {})

    def tokenize(self, text):
        return json.loads(self._ask("/tokenize", {"model": self.model_name, "prompt": text}))["tokens"]

    def _counter(self, pattern):
        return round(sum(map(float, re.findall(f"^{pattern} (.+)$", self._ask("/metrics"), re.MULTILINE))))

    def _ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        url = self.url.removesuffix("/v1") + path
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read().decode()
