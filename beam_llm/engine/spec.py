"""Which engine a step needs. It is fixed at launch and travels in the job graph."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.core.options import EngineOptions, ModelOptions, ServerOptions
from beam_llm.engine.abilities import check_task
from beam_llm.engine.command import template_flag, user_flags
from beam_llm.engine.reasoning import could_swallow_answers, family_parser
from beam_llm.engine.servers import describe_model
from beam_llm.models import ResolvedModel, resolve_model
from beam_llm.models.adapters import Adapter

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
    "keep_engine_secs",
    "max_engine_restarts",
    "startup_timeout_secs",
}
# vLLM's tokenizer modes that encode a conversation with no chat template, and their reasoning parsers.
_ENCODER_PARSERS = {
    "deepseek_v32": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v41",
    "kimi_k3": "kimi_k3",
    "inkling": "inkling",
    "cohere": None,
    "mistral": None,
}
# The mode that vLLM picks by itself, by the architecture's name up to "For".
_ENCODERS = {
    "DeepseekV32": "deepseek_v32",
    "DeepseekV4": "deepseek_v4",
    "DeepseekV41": "deepseek_v41",
    "KimiK3": "kimi_k3",
    "Inkling": "inkling",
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
    chat_encoder: str | None = None
    """For a model with no chat template, the tokenizer mode in which vLLM encodes its conversations."""
    omits_parser: bool = False
    """Whether the server runs without `thinking_format`'s parser, which could swallow the answers."""
    adapters: tuple[Adapter, ...] = ()
    is_pooling: bool = False
    """Whether it embeds, scores or classifies, and so generates nothing."""

    @classmethod
    def resolve(cls, options: EngineOptions, api: str, chat_template: str | None = None) -> Self:
        """Pins the model, and refuses what could only fail after the engine had started.

        `api` is the name of a route: "chat", "completions", "embed", "score" or "classify".
        """
        is_pooling = api not in ("chat", "completions")
        if options.endpoint:
            if chat_template:
                raise ConfigurationError(
                    "A chat template would do nothing with endpoint. Start that server with --chat-template."
                )
            return cls(options, is_pooling=is_pooling)
        flags = user_flags(options)
        model = resolve_model(options.group(ModelOptions))
        if model.is_adapter:
            base = model.config.get("base_model_name_or_path") or "its base model"
            raise ConfigurationError(
                f'model_name: "{model.name}" is an adapter. Name it in adapters, and give {base} here.'
            )
        check_task(model, flags, api if is_pooling else "generate")
        if is_pooling:
            return cls(options, model, is_pooling=True)
        if api == "chat" and not (model.has_chat_template or chat_template or "chat-template" in flags):
            if (encoder := _chat_encoder(model, flags)) is None:
                raise no_chat_template(options.model_name)
            return cls(options, model, chat_encoder=encoder)
        return cls(options, model, chat_template).for_requests({})

    def for_requests(self, fields: Mapping[str, Any], system: str | None = None) -> Self:
        """Fits the reasoning parser to requests with these fields and this system prompt."""
        flags = user_flags(self.options)
        if not (self.model and self.thinking_format) or self._named_parser:
            return self
        template = template_flag(flags) or self.chat_template or self.model.chat_template or ""
        defaults = flags.get("default-chat-template-kwargs")
        omits = could_swallow_answers(self.thinking_format, template, defaults, system, fields)
        return dataclasses.replace(self, omits_parser=omits)

    def with_served_model(self) -> Self:
        """Asks each endpoint for its model, so that other weights under one name get no old answers."""
        name, secret = self.options.model_name, self.options.api_key_secret
        try:
            models = [describe_model(url, name, secret) for url in self.options.endpoint or ()]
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

    @property
    def _named_parser(self) -> str | None:
        return self.options.reasoning_parser or user_flags(self.options).get("reasoning-parser")

    @functools.cached_property
    def thinking_format(self) -> str | None:
        """If replies may hold thinking, the name of the parser that reads it."""
        if self._named_parser or self.model is None or self.is_pooling:
            return None if self.options.reasoning_parser == "none" else self._named_parser
        if self.chat_encoder:
            return _ENCODER_PARSERS[self.chat_encoder]
        return family_parser(self.model.config, self.chat_template or self.model.chat_template or "")

    @property
    def reasoning_parser(self) -> str | None:
        """The parser that the server runs."""
        return None if self.omits_parser else self.thinking_format

    @functools.cached_property
    def server_key(self) -> str:
        """Equal for steps and processes that can share one server."""
        options = self.options.model_dump(include=_SHAPES_SERVER, exclude_defaults=True)
        if self.omits_parser:
            options["reasoning_parser"] = "none"
        elif self.chat_encoder and self.reasoning_parser:
            options["reasoning_parser"] = self.reasoning_parser
        if self.adapters:
            options["adapters"] = [adapter.served_name for adapter in self.adapters]
        if self.is_pooling:
            options["runner"] = "pooling"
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
                self.thinking_format,
                *([self.machine] if self.options.quantization == "auto" else []),
            ]
        )


def no_chat_template(model_name: str) -> ConfigurationError:
    return ConfigurationError(
        f'{model_name} has no chat template. Use api="completions" (or CompletionsModelHandler), '
        "or give chat_template."
    )


def _chat_encoder(model: ResolvedModel, flags: Mapping[str, Any]) -> str | None:
    mode = flags.get("tokenizer-mode", "auto")
    if mode == "auto":
        architectures = model.config.get("architectures") or [""]
        names = [file.name for file in model.files]
        is_mistral = "tekken.json" in names and any(name.startswith("consolidated") for name in names)
        mode = _ENCODERS.get(str(architectures[0]).partition("For")[0], "mistral" if is_mistral else None)
    return mode if mode in _ENCODER_PARSERS else None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]
