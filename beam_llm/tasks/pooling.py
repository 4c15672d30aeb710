"""What the tasks `embed`, `score` and `classify` share: vLLM pools a text's tokens into one result."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from beam_llm.batching.prompts import HASH_BYTES, sort_key
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.hashing import digest
from beam_llm.core.options import EngineOptions
from beam_llm.core.request import encode
from beam_llm.engine.abilities import served_config
from beam_llm.engine.client import Engine
from beam_llm.engine.command import user_flags
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import ROUTES, Call, NotFoundError, Reply
from beam_llm.tasks.base import EncodedRequest, Task
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.spec import GenerateSpec

# These say what is sent, or how the reply is to be read.
_OUR_FIELDS = {"model", "messages", "encoding_format", "embed_dtype", "endianness"}
_LENGTH_STEP = 1.25


class PoolingTask(Task):
    """Each row is a request of its own, which the engine sends in a list with its neighbours.

    Attributes:
        name: The output column.
        prompter: Makes a row's text. Its `fields` are the rest of every request.
    """

    def __init__(self, spec: GenerateSpec, *, typed: bool) -> None:
        engine = EngineSpec.resolve(spec.group(EngineOptions), spec.task)
        if spec.endpoint and (typed or spec.checkpoint_path):
            engine = engine.with_served_model()
        elif not spec.endpoint:
            engine = dataclasses.replace(engine, machine=spec.machine())
        self.engine, self.route, self.name = engine, ROUTES[spec.task], spec.output_column
        self.prompter = self._prompter(spec, checked_fields(spec.task, spec.extra_body or {}))
        self.truncator = self.prompter.truncator
        self._is_checked = False

    @property
    def identity(self) -> str:
        return f"{self.route.path} {self.prompter!r} {self.prompter.field_columns} {self.truncator!r}"

    def input_columns(self) -> dict[str, str]:
        return self.prompter.columns()

    def requests(self, rows: Block) -> list[EncodedRequest | RowError]:
        fields = self.prompter.fields
        shared = encode([self.engine.answer_key, self.route.path, sorted(fields.items())])
        body_end = b"," + encode({**fields, "model": self.engine.options.model_name})[1:]
        requests: list[EncodedRequest | RowError] = []
        for row in rows.values(self.prompter.columns_read):
            try:
                texts = self._texts(kept := self.prompter.fit(row))
                start = encode(dict(zip(self.route.texts, texts, strict=True)))[:-1]
                fingerprint, key = digest(shared + start), length_key(texts)
                requests.append(
                    EncodedRequest(fingerprint, start + body_end, key, is_truncated=kept is not row)
                )
            except RowError as error:
                requests.append(error.with_traceback(None))
        return requests

    def call(self, request: EncodedRequest) -> Call:
        return Call(self.route, request.body, rewrite=self._rewrite, may_join=True)

    def prompt(self, request: EncodedRequest) -> str:
        body = orjson.loads(request.body)
        return "\n".join(body[name] for name in self.route.texts)

    def check_engine(self, engine: Engine) -> None:
        if not self._is_checked:
            self._try(engine)
            self.prompter.check_engine(engine)
            self._is_checked = True

    def _prompter(self, spec: GenerateSpec, fields: dict[str, Any]) -> Prompter:
        prompter = dataclasses.replace(Prompter.of(spec, None, None), api="completions", fields=fields)
        return prompter.with_truncator(spec, self.engine)

    def _texts(self, row: Mapping[str, Any]) -> Sequence[str]:
        """One for each of the route's `texts`. Raises `RowError`."""
        return [str(self.prompter.prompt(row))]

    def _try(self, engine: Engine) -> None:
        """Sends trial requests. Raises `ConfigurationError`."""
        raise NotImplementedError

    def _rewrite(self, body: dict[str, Any]) -> Reply:
        """Checks or converts a reply as it arrives, and so before a checkpoint has it."""
        return Reply(body)


def model_config(engine: EngineSpec) -> dict[str, Any] | None:
    """None with `endpoint`."""
    return served_config(engine.model, user_flags(engine.options)) if engine.model else None


def checked_fields(task: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    if taken := sorted(fields.keys() & {*_OUR_FIELDS, *ROUTES[task].texts}):
        raise ConfigurationError(f"extra_body cannot set {', '.join(taken)}. Leave it out.")
    return dict(fields)


def length_key(texts: Sequence[str]) -> bytes:
    """Orders by the query if there is one, then by length, and among like lengths by prefix."""
    *leading, last = (text.encode(errors="surrogatepass") for text in texts)
    step = int(math.log(len(last) + 1, _LENGTH_STEP))
    return b"".join([*map(sort_key, leading), step.to_bytes(HASH_BYTES), sort_key(last)])


def result(reply: Reply) -> dict[str, Any]:
    """The one item of a reply that has no error."""
    assert reply.body
    return reply.body["data"][0]


def send_trial(engine: Engine, task: str, fields: Mapping[str, Any], **transport: Any) -> list[Reply]:
    """Each server's reply to a short text. Raises `ConfigurationError` if one cannot do the task."""
    route, name = ROUTES[task], engine.spec.options.model_name
    problem = f'{name} failed a trial request for task="{task}", so no row was sent'
    try:
        replies = engine.send_to_each(
            Call(route, encode({**route.probe, **fields, "model": name}), **transport)
        )
    except NotFoundError as error:
        raise ConfigurationError(f"{problem}. It may be a model for another task: {error}") from None
    if refusal := next(filter(None, (reply.error for reply in replies)), None):
        raise ConfigurationError(f"{problem}: {refusal.message}")
    return replies
