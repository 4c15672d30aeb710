"""From a request to the tokens that the engine would see."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from beam_llm.core.errors import BeamLLMError, ConfigurationError
from beam_llm.core.options import ModelOptions
from beam_llm.core.request import Api, Prompt
from beam_llm.engine.chat_template import ChatTemplate
from beam_llm.engine.command import template_flag, user_flags
from beam_llm.engine.spec import EngineSpec, no_chat_template
from beam_llm.models import ResolvedModel, read_model_file, resolve_model


def find_model(engine: EngineSpec, needed_by: str = "a plan") -> ResolvedModel:
    """The job's model. Behind an endpoint, the one that the server says it loaded, or that of its name."""
    if engine.model:
        return engine.model
    faults = []
    for name in dict.fromkeys((*engine.served, engine.options.model_name)):
        try:
            return resolve_model(ModelOptions.parse(model_name=name))
        except BeamLLMError as error:
            faults.append(str(error).removeprefix("model_name: "))
    raise ConfigurationError(
        f"{needed_by} needs the tokenizer of the endpoint's model, and found none: {' '.join(faults)} "
        "Leave endpoint out, and give the model's Hugging Face id or folder as model_name."
    )


class Encoder:
    """A model's tokenizer and, for the chat API, its chat template."""

    def __init__(self, engine: EngineSpec, model: ResolvedModel, api: Api, needed_by: str = "a plan") -> None:
        self._tokenizer = _load_tokenizer(model, engine.options, needed_by)
        self._chat = _load_chat_template(engine, model, needed_by) if api == "chat" else None

    def render(self, prompt: Prompt, fields: Mapping[str, Any]) -> str:
        """Raises `RowError`."""
        return self._chat.render(prompt, fields) if self._chat else str(prompt)  # type: ignore[arg-type]

    def encode(self, text: str, fields: Mapping[str, Any]) -> list[int]:
        # A chat template writes its own special tokens.
        special = bool(fields.get("add_special_tokens", self._chat is None))
        return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def encode_pair(self, first: str, second: str) -> list[int]:
        """As a cross-encoder gets a query and a document."""
        if hasattr(Tokenizer, "compile"):  # From release 1.0.
            return list(self._tokenizer.encode((first, second)).ids)
        return list(self._tokenizer.encode(first, second).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))


def _load_tokenizer(model: ResolvedModel, options: ModelOptions, needed_by: str) -> Any:
    cure = "Load the tokenizer with transformers, and save it into a copy of the model with save_pretrained."
    if (data := read_model_file(model, "tokenizer.json", options)) is None:
        raise ConfigurationError(f"{model.name} has no tokenizer.json, which {needed_by} needs. {cure}")
    try:
        # Some are saved with the truncation and padding of their training.
        whole = {**json.loads(data), "truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(whole))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From release 1.0.
    except Exception as error:  # Before 1.0, the library raises plain `Exception`.
        raise ConfigurationError(
            f"cannot load the tokenizer.json of {model.name} ({error}). {cure}"
        ) from None


def _load_chat_template(engine: EngineSpec, model: ResolvedModel, needed_by: str) -> ChatTemplate:
    flags = user_flags(engine.options)
    if engine.chat_encoder:
        raise ConfigurationError(
            f"{needed_by} needs a chat template to count tokens, and {model.name} has none: vLLM encodes "
            "its conversations itself. Give a similar template as chat_template."
        )
    if not (source := template_flag(flags) or engine.chat_template or model.chat_template or ""):
        raise no_chat_template(model.name)
    variables = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        settings = _as_mapping(read_model_file(model, file, engine.options), f"the {file} of {model.name}")
        for name, token in settings.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                variables[name] = text
    name = "default-chat-template-kwargs"
    return ChatTemplate(source, {**variables, **_as_mapping(flags.get(name), name)})


def _as_mapping(value: Any, what: str) -> dict[str, Any]:
    try:
        return dict(json.loads(value) if isinstance(value, str | bytes) else value or {})
    except (TypeError, ValueError):
        raise ConfigurationError(f"{what} is not a JSON object. Correct it.") from None
