"""The task that sends the lines of an OpenAI batch file, each as it is written."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.hashing import digest
from beam_llm.core.options import BatchingOptions, EngineOptions, ModelOptions
from beam_llm.core.request import Api, Prompt, Request, as_messages, encode
from beam_llm.core.response import TOKEN_COUNTS, Response, first_choice, token_counts
from beam_llm.engine.lazy import LazyCall
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import ROUTES, Call, Reply, Route
from beam_llm.models import resolve_model
from beam_llm.tasks.base import EncodedRequest, Task
from beam_llm.tasks.image_sources import ImageSources
from beam_llm.tasks.images import Images
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.spec import GenerateSpec

_PROMPT_FIELDS = {"chat": "messages", "completions": "prompt", "embed": "input"}
_APIS = {ROUTES[api].path: api for api in _PROMPT_FIELDS}
# A line for an API that the server lacks fails alone.
_ROUTES = {api: dataclasses.replace(ROUTES[api], is_optional=True) for api in _PROMPT_FIELDS}
_OPTIONS = {
    *(*EngineOptions.model_fields, *BatchingOptions.model_fields, "checkpoint_path", "task", "adapters"),
    *("chat_template", "chat_template_file", "image_root", "image_hosts"),
    *("output_column", "pk_column", "keep_columns"),
}


class Line(NamedTuple):
    api: str
    prompt: Any
    fields: dict[str, Any]
    """The rest of its body, without the model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinePrompter(Prompter):
    """Reads a row as a line. `api` says only whether a plan has a chat template for the chat lines."""

    line_images: Images

    def columns(self) -> dict[str, str]:
        return dict.fromkeys(("custom_id", "method", "url", "body"), "input_format")

    def line(self, values: Mapping[str, Any]) -> Line:
        """Its images are not read yet. Raises `RowError`."""
        url, body = values.get("url") or "", values.get("body")
        if not values.get("custom_id"):
            raise RowError("invalid_input", 'the line has no "custom_id" to tell its result by.')
        if (method := values.get("method") or "POST").upper() != "POST":
            raise RowError("invalid_input", f'"method" must be POST, not "{method[:200]}".')
        if (api := _APIS.get(url.removeprefix("/v1"))) is None:
            known = ", ".join(f"/v1{path}" for path in _APIS)
            raise RowError("invalid_input", f'"url" must be one of {known}, not "{url[:200]}".')
        if not isinstance(body, dict) or not (prompt := body.get(field := _PROMPT_FIELDS[api])):
            raise RowError(
                "invalid_input", f'"body" must be an object with "{_PROMPT_FIELDS[api]}" for {url}.'
            )
        if body.get("stream"):
            raise RowError("invalid_input", 'a batch cannot stream. Leave "stream" out.')
        if api == "chat":
            if not (isinstance(prompt, list) and as_messages(prompt)):
                raise RowError("invalid_input", '"messages" is not a list of messages that each have a role.')
            prompt = self.line_images.add_parts(prompt, {})
        return Line(
            api, prompt, {name: value for name, value in body.items() if name not in (field, "model")}
        )

    def request(self, values: Mapping[str, Any]) -> Request:
        api, prompt, fields = self.line(values)
        prompt = self.line_images.with_names(prompt) if api == "chat" else _as_text(prompt)
        return Request(prompt, {"add_special_tokens": api != "chat", **fields})


class BatchTask(Task):
    """A job's prompt and sampling defaults do not apply, so a line gets what `vllm run-batch` gives it."""

    def __init__(self, spec: GenerateSpec) -> None:
        unused = (name for name in GenerateSpec.model_fields if name not in _OPTIONS)
        spec.refuse(*unused, because="with an OpenAI batch file, whose lines are whole requests")
        self.name, self.engine = spec.output_column, _engine(spec)
        # It stands for all three in the checkpoint, whose replies were checked as they arrived.
        self.route = Route("", {})
        self._images = Images((), ImageSources.of(spec.image_root, spec.image_hosts), checks_messages=True)
        model = self.engine.model
        lacks_template = model and not (model.has_chat_template or self.engine.chat_template)
        api: Api = "completions" if self.engine.is_pooling or lacks_template else "chat"
        self.prompter = LinePrompter(api, {}, "body", None, None, None, None, line_images=self._images)
        self._engine_json = encode([self.engine.answer_key, self.engine.reasoning_parser])

    def input_columns(self) -> dict[str, str]:
        return self.prompter.columns()

    def fields(self) -> list[pa.Field]:
        types = {"": pa.string(), "_finish_reason": pa.string()}
        types |= {f"_{count}": pa.int64() for count in TOKEN_COUNTS} | {"_response": pa.json_()}
        return [pa.field(self.name + suffix, kind) for suffix, kind in types.items()]

    def requests(self, rows: Block) -> list[EncodedRequest | RowError]:
        lines = list(map(self._line, rows.values()))
        chats = (line.prompt for line in lines if isinstance(line, Line) and line.api == "chat")
        inspected = self._images.inspect(chats)
        requests: list[EncodedRequest | RowError] = []
        for line, row_id in zip(lines, rows.ids, strict=True):
            try:
                requests.append(self._encode(line, row_id, inspected) if isinstance(line, Line) else line)
            except RowError as error:
                requests.append(error.with_traceback(None))
        return requests

    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        bodies = [reply.body or {} for reply in replies]
        choices = list(map(first_choice, bodies))
        return [
            [choice.text if choice.has_text else None for choice in choices],
            [choice.finish_reason for choice in choices],
            *map(list, zip(*map(token_counts, bodies), strict=True)),
            [reply.body for reply in replies],
        ]

    def call(self, request: EncodedRequest) -> Call:
        api, images = request.context
        if images:
            return LazyCall(_ROUTES[api], request.body, load=functools.partial(self._images.load, images))
        return Call(_ROUTES[api], request.body)

    def prompt(self, request: EncodedRequest) -> Prompt:
        api = request.context[0]
        prompt = orjson.loads(request.body)[_PROMPT_FIELDS[api]]
        return prompt if api == "chat" else _as_text(prompt)

    def depends_on_server(self, reply: Reply, limit: int) -> bool:
        """Whether it may be the server's context that cut the answer off, and not the line's own limit."""
        response = Response(reply.body or {})
        cut_off = [choice.finish_reason for choice in response.choices].count("length")
        return bool(cut_off) and not 0 < cut_off * limit <= (response.usage.completion_tokens or 0)

    def _line(self, values: Mapping[str, Any]) -> Line | RowError:
        try:
            line = self.prompter.line(values)
        except RowError as error:
            return error.with_traceback(None)
        if self.engine.model and self.engine.is_pooling != (line.api == "embed"):
            does = "only embeds" if self.engine.is_pooling else 'generates text (unless task is "embed")'
            return RowError(
                "invalid_input",
                f"{self.engine.model.name} {does}, and cannot answer {values['url']}. "
                "Run such lines as a job of their own.",
            )
        return line

    def _encode(self, line: Line, row_id: str | None, inspected: Mapping[Any, Any]) -> EncodedRequest:
        api, prompt, fields = line
        prompt, images = self._images.with_digests(prompt, inspected) if api == "chat" else (prompt, [])
        text, end = encode(prompt), encode({**fields, "model": self.engine.options.model_name})
        # A line with no temperature gets the model's own, which samples.
        samples = api != "embed" and fields.get("temperature") != 0
        limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
        # Only the fields themselves are sorted: the order inside a schema shapes the answer.
        rest = encode([api, sorted(fields.items()), row_id if samples else None])
        return EncodedRequest(
            digest(b"[%b,%b,%b]" % (self._engine_json, text, rest)),
            b'{"%b":%b,%b' % (_PROMPT_FIELDS[api].encode(), text, end[1:]),
            self._images.sort_key(text),
            limit if type(limit) is int and 0 < limit < 2**31 else 0,
            not samples,
            (api, images),
        )


def _engine(spec: GenerateSpec) -> EngineSpec:
    if spec.task not in ("generate", "embed"):
        raise ConfigurationError(f'an OpenAI batch file has no lines for task="{spec.task}". Leave task out.')
    options = spec.group(EngineOptions)
    embeds = spec.task == "embed" or not (
        spec.endpoint or resolve_model(spec.group(ModelOptions)).pooling is None
    )
    engine = EngineSpec.resolve(options, "embed" if embeds else "completions", spec.text_of("chat_template"))
    if spec.endpoint:
        return engine.with_served_model()
    # Each line may switch thinking on or off, so no parser can be chosen that suits them all.
    return dataclasses.replace(engine, machine=spec.machine(), omits_parser=not spec.reasoning_parser)


def _as_text(prompt: Any) -> str:
    """For a plan, to which a line is one prompt. It may also be a list of texts, or of token ids."""
    parts = prompt if isinstance(prompt, list) else [prompt]
    return "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
