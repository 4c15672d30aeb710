"""The task that generates text: one prompt and one answer for each row."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
import pyarrow as pa

from beam_llm.batching.prompts import sort_key
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.hashing import content_hash, digest
from beam_llm.core.options import EngineOptions
from beam_llm.core.request import PROMPT_FIELDS, STREAM_FIELDS, Prompt, encode
from beam_llm.core.response import Response
from beam_llm.core.stream import Chunk
from beam_llm.engine.client import Engine
from beam_llm.engine.command import user_flags
from beam_llm.engine.lazy import LazyCall
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import ROUTES, Call, Reply
from beam_llm.schemas import OutputSchema, choices_schema, compile_schema
from beam_llm.tasks.base import EncodedRequest, Task
from beam_llm.tasks.canary import run_canary
from beam_llm.tasks.columns import OutputColumns
from beam_llm.tasks.formatters import load_formatter
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.spec import GenerateSpec


class EncodedFields(NamedTuple):
    body_end: bytes
    identity: bytes
    limit: int
    samples: bool


class GenerateTask(Task):
    """A spec made ready to run: the model pinned, files read, schemas compiled and users' code packed.

    `typed` says that the rows go to a table, whose every column needs a type.
    """

    def __init__(self, spec: GenerateSpec, *, typed: bool) -> None:
        engine = EngineSpec.resolve(spec.group(EngineOptions), spec.api, spec.text_of("chat_template"))
        if spec.endpoint and (typed or spec.checkpoint_path):
            engine = engine.with_served_model()
        elif not spec.endpoint:
            engine = dataclasses.replace(engine, machine=spec.machine())
        stored = engine.model if spec.auto_build_prompt else None
        schema = _schema(spec, stored.output_schema if stored else None)
        if schema and spec.api == "completions" and engine.thinking_format and not spec.reasoning_parser:
            # With a parser, vLLM constrains only what follows the thinking, and a raw prompt starts none.
            options = engine.options.model_copy(update={"reasoning_parser": "none"})
            engine = dataclasses.replace(engine, options=options, omits_parser=False)
        _check_tools(spec)
        formatter = None if spec.output_formatter is None else load_formatter(spec.output_formatter)
        answer_type = schema.arrow_type if schema else pa.string()
        if formatter and formatter.arrow_type is not None:
            answer_type = formatter.arrow_type
        elif formatter and not (typed or (formatter.stream and spec.checkpoint_path)):
            answer_type = None

        self.prompter = Prompter.of(spec, schema, stored.prompt_template if stored else None)
        system = self.prompter.system
        self.engine = engine.for_requests(self.prompter.fields, system.source if system else None)
        self.prompter = self.prompter.with_truncator(spec, self.engine)
        self.truncator = self.prompter.truncator
        if self.prompter.images and engine.model:
            self.prompter.images.check_model(engine.model)
        self.route = ROUTES[spec.api]
        self.reads_whole_row = formatter is not None
        self.output = OutputColumns(
            spec.output_column,
            answer_type,
            schema,
            formatter,
            has_reasoning=bool(engine.thinking_format),
            has_logprobs=spec.logprobs is not None,
        )
        self._listener = formatter if formatter and formatter.stream else None
        self.value_type = answer_type if self._listener else None
        self._engine_json = encode(engine.answer_key)
        self._body_start = b"{%b:" % encode(PROMPT_FIELDS[spec.api])
        self._respelling: tuple[bytes, bytes] | None = None

    @property
    def identity(self) -> str:
        # This very text is hashed into the names of stored run records.
        return "".join(map(repr, filter(None, (self.prompter, self.prompter.images, self.truncator))))

    def input_columns(self) -> dict[str, str]:
        return self.prompter.columns()

    def fields(self) -> list[pa.Field]:
        return self.output.fields()

    def requests(self, rows: Block) -> list[EncodedRequest | RowError]:
        requests: list[EncodedRequest | RowError] = []
        prompter, by_params = self.prompter, {}
        values = rows.values(None if self._listener else prompter.columns_read)
        inspected = prompter.images.inspect(prompter.valid_prompts(values)) if prompter.images else None
        for row, row_id in zip(values, rows.ids, strict=True):
            try:
                prompt = prompter.prompt(kept := prompter.fit(row))
                params = repr(row.get(prompter.params_column or ""))
                if params not in by_params:
                    by_params[params] = self.encode_fields(prompter.params(row))
                request = self.encode(prompt, by_params[params], row, row_id, inspected)
                requests.append(request if kept is row else request._replace(is_truncated=True))
            except RowError as error:
                requests.append(error.with_traceback(None))
        return requests

    def encode_fields(self, params: Mapping[str, Any]) -> EncodedFields:
        """All of a request but its prompt, which rows with equal parameters share. Raises `RowError`."""
        fields = {**self.prompter.fields, **params}
        ours = {"model": self.engine.options.model_name, **(STREAM_FIELDS if self._listener else {})}
        body_end = b"," + encode(fields | ours)[1:]
        samples = fields["temperature"] != 0
        # A greedy answer that ended by itself is the same under any limit that it fits in.
        limit = fields["max_tokens"] if samples else fields.pop("max_tokens")
        # Only the fields themselves are sorted: the order inside a schema shapes the answer.
        return EncodedFields(body_end, encode(sorted(fields.items())), limit, samples)

    def encode(
        self,
        prompt: Any,
        fields: EncodedFields,
        row: Mapping[str, Any],
        row_id: str | None,
        inspected: Mapping[Any, Any] | None = None,
    ) -> EncodedRequest:
        """`inspected` is what `Images.inspect` found. Raises `RowError`."""
        context: Any = row if self._listener else None
        if images := self.prompter.images:
            prompt, own = images.with_digests(prompt, inspected or {})
            context = context, own
        text = encode(prompt)
        owner = [row_id] if fields.samples else []
        if self._listener:
            owner += [self._listener.identity, str(self.value_type), content_hash(row)]
        # A JSON list of the engine, the prompt, the fields and whose answer it is.
        identity = b"[%b,%b,%b,%b]" % (
            self._engine_json,
            text,
            fields.identity,
            encode(owner) if owner else b"[]",
        )
        return EncodedRequest(
            digest(identity),
            b"".join((self._body_start, text, fields.body_end)),
            images.sort_key(text) if images else sort_key(text),
            fields.limit,
            not fields.samples,
            context,
        )

    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        values = rows.values() if self.reads_whole_row else [{}] * len(rows)
        answers, *others = self.output.fill(values, replies)
        return [self.prompter.refuse_tool_calls(answers, replies), *others]

    def call(self, request: EncodedRequest) -> Call:
        images = self.prompter.images
        row, own = request.context if images else (request.context, ())
        listener = functools.partial(self._listen, row) if self._listener else None
        body = request.body
        if self._respelling:
            constraint, form = self._respelling
            start, found, end = body.rpartition(constraint)
            body = b"".join((start, form, end)) if found else body  # A row may have its own constraint.
        if images and own:
            return LazyCall(self.route, body, listener, load=functools.partial(images.load, own))
        return Call(self.route, body, listener)

    def prompt(self, request: EncodedRequest) -> Prompt:
        return orjson.loads(request.body)[PROMPT_FIELDS[self.prompter.api]]

    def check_engine(self, engine: Engine) -> None:
        self.prompter.check_engine(engine)
        schema = self.output.schema
        form = run_canary(engine, self.prompter, schema)
        # Only what is sent changes. Fingerprints keep the plain constraint, whichever server answers.
        if schema and form != schema.constraint:
            self._respelling = encode(schema.constraint)[1:-1], encode(form)[1:-1]

    def is_answer(self, reply: Reply) -> bool:
        return self.output.has_answer(reply.body or {})

    def holds_under(self, reply: Reply, sent_limit: int, limit: int) -> bool:
        response = Response(reply.body or {})
        return (
            response.finish_reason != "length" and (response.usage.completion_tokens or sent_limit) <= limit
        )

    def depends_on_server(self, reply: Reply, limit: int) -> bool:
        """vLLM lowers a limit that does not fit beside the prompt, and does not say so."""
        body = reply.body or {}
        allowed = limit * [choice.get("finish_reason") for choice in body["choices"]].count("length")
        return bool(allowed) and (Response(body).usage.completion_tokens or allowed) < allowed

    def _listen(self, row: Mapping[str, Any], chunks: Iterator[Chunk]) -> Any:
        assert self._listener
        return self.output.typed(self._listener.apply(row, chunks))


def _schema(spec: GenerateSpec, stored: dict[str, Any] | None) -> OutputSchema | None:
    if spec.output_choices_file:
        lines = (spec.text_of("output_choices") or "").splitlines()
        return choices_schema([line.strip() for line in lines if line.strip()])
    if spec.output_choices is not None:
        return choices_schema(spec.output_choices)
    given = spec.text_of("output_schema")
    chosen = stored if given is None else given
    return None if chosen is None else compile_schema(chosen)


def _check_tools(spec: GenerateSpec) -> None:
    if spec.tools and not spec.endpoint and "tool-call-parser" not in user_flags(spec):
        raise ConfigurationError(
            "tools need the parser for this model's way of calling them. Set, for example, "
            'vllm_server_kwargs={"enable-auto-tool-choice": true, "tool-call-parser": "hermes"}.'
        )
