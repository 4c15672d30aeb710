"""Which engine a step needs. It is fixed at launch and travels in the job graph."""

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.core.options import EngineOptions, ModelOptions, ServerOptions
from beam_llm.core.request import Api
from beam_llm.engine.command import reasoning_parser, user_flags
from beam_llm.engine.servers import describe_model
from beam_llm.models import ResolvedModel, resolve_model

_SHAPES_ANSWERS = {"dtype", "quantization", "kv_cache_dtype", "trust_remote_code"}
# Of vllm_server_kwargs and env_vars, only what is known to be harmless is left out of fingerprints.
_HARMLESS = frozenset(
    """
    async-scheduling block-size cpu-offload-gb data-parallel-size enable-chunked-prefill
    enable-prefix-caching enforce-eager gpu-memory-utilization kv-cache-memory-bytes max-model-len
    max-num-batched-tokens max-num-seqs num-gpu-blocks-override pipeline-parallel-size tensor-parallel-size
    CUDA_VISIBLE_DEVICES HF_TOKEN OMP_NUM_THREADS VLLM_CPU_KVCACHE_SPACE VLLM_ENABLE_CUDA_COMPATIBILITY
    VLLM_LOGGING_LEVEL
    """.split()  # noqa: SIM905
)
_SHAPES_SERVER = {"model_name", "endpoint", *ServerOptions.model_fields} - {
    "max_engine_restarts",
    "startup_timeout_secs",
}


@dataclass(frozen=True)
class EngineSpec:
    options: EngineOptions
    model: ResolvedModel | None = None
    """None with `endpoint`."""
    chat_template: str | None = None
    served: tuple[str, ...] = ()
    """With `endpoint`, what the servers say that they loaded under the model's name."""
    served_lengths: tuple[int, ...] = ()
    """With `endpoint`, the servers' `max_model_len`."""
    machine: str = ""
    """The workers' GPUs, as far as the launch knows them."""

    @classmethod
    def resolve(cls, options: EngineOptions, api: Api, chat_template: str | None = None) -> Self:
        """Pins the model, and refuses what could only fail after the engine had started."""
        if options.endpoint:
            if chat_template:
                raise ConfigurationError(
                    "A chat template would do nothing with endpoint. Start that server with --chat-template."
                )
            return cls(options)
        flags = user_flags(options)
        model = resolve_model(options.group(ModelOptions))
        if api == "chat" and not (model.has_chat_template or chat_template or "chat-template" in flags):
            raise no_chat_template(options.model_name)
        return cls(options, model, chat_template)

    def with_served_model(self) -> Self:
        """Asks each endpoint for its model, so that other weights under one name get no old answers."""
        name = self.options.model_name
        try:
            models = [describe_model(url, name) for url in self.options.endpoint or ()]
        except EngineError as error:
            raise ConfigurationError(str(error)) from None
        return dataclasses.replace(
            self,
            served=tuple(sorted({str(model.get("root") or name) for model in models})),
            served_lengths=tuple(model.get("max_model_len") or 0 for model in models),
        )

    @property
    def model_identity(self) -> str:
        return (
            self.model.identity
            if self.model
            else f"endpoint:{','.join(self.served) or self.options.model_name}"
        )

    @functools.cached_property
    def reasoning_parser(self) -> str | None:
        if self.model is None:
            return reasoning_parser(self.options, {}, "")
        template = self.chat_template or self.model.chat_template or ""
        chosen = user_flags(self.options).get("reasoning-parser")
        return chosen or reasoning_parser(self.options, self.model.config, template)

    @functools.cached_property
    def server_key(self) -> str:
        """Equal for steps and processes that can share one server."""
        options = self.options.model_dump(include=_SHAPES_SERVER, exclude_defaults=True)
        return _digest([options, self.model and self.model.identity, self.chat_template])

    @functools.cached_property
    def context_key(self) -> str:
        """Equal for engines that refuse and cut off the same requests. By default, memory decides that."""
        return _digest([self.server_key, self.served_lengths, self.machine])

    @functools.cached_property
    def answer_key(self) -> str:
        """Equal for engines that give the same answer to the same request."""
        extras = {**user_flags(self.options), **(self.options.env_vars or {})}
        return _digest(
            [
                self.model_identity if self.model else [self.model_identity, self.options.model_name],
                self.options.model_dump(include=_SHAPES_ANSWERS, exclude_defaults=True),
                {name: value for name, value in extras.items() if name not in _HARMLESS},
                self.chat_template,
                self.reasoning_parser,
                *([self.machine] if self.options.quantization == "auto" else []),
            ]
        )


def no_chat_template(model_name: str) -> ConfigurationError:
    return ConfigurationError(
        f'{model_name} has no chat template. Use api="completions" (or CompletionsModelHandler), '
        "or give chat_template."
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]
