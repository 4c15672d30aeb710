"""`truncate_column`: cuts the end off one column, so that a row's prompt and its answer fit the context."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.request import Api, Prompt, encode
from beam_llm.engine.abilities import pooling_length
from beam_llm.engine.client import Engine
from beam_llm.engine.command import user_flags
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Call, Route
from beam_llm.models import ResolvedModel

if TYPE_CHECKING:
    from beam_llm.engine.encoder import Encoder

Values = Mapping[str, Any]

_OPTION = "truncate_column"
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_TOKENIZE = Route("/tokenize", {"prompt": "Hi"}, is_versioned=False)
# Few texts have more, so a first try at this length seldom fits.
_CHARS_A_TOKEN = 6

_lock = threading.Lock()
_encoders: dict[tuple[str, str, Api], "Encoder"] = {}


@dataclass(frozen=True)
class Truncator:
    """Counts tokens with the model's own tokenizer, before the shuffle. So `plan` sees the same cut."""

    column: str
    max_model_len: int
    api: Api
    engine: EngineSpec = field(repr=False)
    model: ResolvedModel = field(repr=False)

    @classmethod
    def of(cls, column: str, engine: EngineSpec, api: Api = "completions", answer_tokens: int = 0) -> Self:
        """Raises `ConfigurationError`. With "completions", texts are counted without a chat template."""
        from beam_llm.engine.encoder import find_model  # It loads the tokenizers library.

        if not (engine.model or engine.served):
            engine = engine.with_served_model()
        model = find_model(engine, _OPTION)
        length = _managed_length(engine, model) if engine.model else min(engine.served_lengths)
        if not length:
            cure = "Set it" if engine.model else "Use a server that has it in /v1/models, as vLLM does"
            raise ConfigurationError(f"{_OPTION} needs max_model_len, which is not known. {cure}.")
        truncator = cls(column, length, api, engine, model)
        if answer_tokens >= truncator._usable_tokens:
            raise ConfigurationError(
                f"max_new_tokens ({answer_tokens}) leaves no room for a prompt in max_model_len ({length}). "
                "Lower the first or raise the second."
            )
        truncator._encoder()  # Refuses a model that has no tokenizer.
        return truncator

    def fit(
        self,
        row: Values,
        prompt_of: Callable[[Values], Prompt],
        fields: Values | None = None,
        answer_tokens: int = 0,
    ) -> Values:
        """`row` itself if its prompt fits, or else a copy whose column is cut. Raises `RowError`.

        Args:
            row: The row's values.
            prompt_of: Gives a row's text, its messages, or a cross-encoder's (query, document) tuple.
            fields: The request's fields, for the chat template.
            answer_tokens: The room to leave.
        """
        room, encoder = self._usable_tokens - answer_tokens, self._encoder()
        count = functools.partial(_count, encoder, fields or {})
        text = row.get(self.column)
        if not isinstance(text, str) or text.isspace():
            if count(prompt_of(row), room) > room:
                raise self._too_long(f'"{self.column}" holds no text to cut', answer_tokens)
            return row

        def cut(length: int) -> Values:
            return row if length >= len(text) else {**row, self.column: text[:length]}

        # A huge text is never rendered or tokenized whole.
        long = min(len(text), max(room, 1) * _CHARS_A_TOKEN)
        while (long_tokens := count(prompt_of(cut(long)), room)) <= room:
            if long >= len(text):
                return row
            long = min(len(text), 4 * long)
        short = len(text) - len(text.lstrip()) + 1  # Any less would make an empty prompt.
        if (short_tokens := count(prompt_of(cut(short)))) > room:
            raise self._too_long(f'it has {short_tokens:,} tokens besides "{self.column}"', answer_tokens)
        # An interpolation search. A step takes off at least a sixteenth, however uneven the text is.
        while long - short > 1 and room - short_tokens > room // 1000:
            share = min(max((room + 0.5 - short_tokens) / (long_tokens - short_tokens), 1 / 16), 15 / 16)
            middle = short + max(int((long - short) * share), 1)
            if (tokens := count(prompt_of(cut(middle)))) <= room:
                short, short_tokens = middle, tokens
            else:
                long, long_tokens = middle, tokens
        return cut(short)

    def check_engine(self, engine: Engine) -> None:
        """A managed engine shortens its context to what its memory holds, which a launch cannot know."""
        if self.engine.model and (actual := _running_length(engine)) and actual < self.max_model_len:
            raise ConfigurationError(
                f"{_OPTION} cuts rows to {self.max_model_len:,} tokens, but the engine takes only "
                f"{actual:,}. Set max_model_len={actual}."
            )

    @property
    def _usable_tokens(self) -> int:
        """transformers overrides parts of some tokenizers, so the server may count a few more."""
        return self.max_model_len - 2 - self.max_model_len // 256

    def _encoder(self) -> "Encoder":
        """Loaded once in a process."""
        key = (self.model.identity, self.engine.server_key, self.api)
        with _lock:
            if key not in _encoders:
                from beam_llm.engine.encoder import Encoder

                _encoders[key] = Encoder(self.engine, self.model, self.api, _OPTION)
            return _encoders[key]

    def _too_long(self, why: str, answer_tokens: int) -> RowError:
        answer = f" with an answer of {answer_tokens:,} tokens" if answer_tokens else ""
        return RowError(
            "prompt_too_long",
            f"the prompt does not fit max_model_len ({self.max_model_len:,}){answer}, and {why}.",
        )


def _count(encoder: "Encoder", fields: Values, prompt: Prompt, enough: int = 0) -> int:
    """The prompt's tokens. If it has at most `enough` bytes, then their number, which is no smaller."""
    text = prompt if isinstance(prompt, tuple) else encoder.render(prompt, fields)
    if (size := len(encode(text))) <= enough:
        return size
    return len(encoder.encode(text, fields) if isinstance(text, str) else encoder.encode_pair(*text))


def _managed_length(engine: EngineSpec, model: ResolvedModel) -> int | None:
    given = str(engine.options.max_model_len or user_flags(engine.options).get("max-model-len"))
    if given.isdecimal():
        return int(given)
    config = {**model.config, **(model.config.get("text_config") or {})}
    positions = min((config[key] for key in _CONTEXT_KEYS if config.get(key)), default=None)
    return pooling_length(model, engine.options, positions) if engine.is_pooling else positions


@functools.lru_cache(maxsize=8)
def _running_length(engine: Engine) -> int:
    call = Call(_TOKENIZE, encode({**_TOKENIZE.probe, "model": engine.spec.options.model_name}))
    return min(((reply.body or {}).get("max_model_len", 0) for reply in engine.send_to_each(call)), default=0)
