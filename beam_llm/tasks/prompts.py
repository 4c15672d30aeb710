"""From a row to its request."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.request import Api, Prompt, Request, flatten_params, row_params
from beam_llm.core.response import first_choice
from beam_llm.engine.client import Engine
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Reply
from beam_llm.schemas import OutputSchema
from beam_llm.tasks.chat import parsed, to_messages, to_tools
from beam_llm.tasks.spec import GenerateSpec
from beam_llm.tasks.truncate import Truncator
from beam_llm.tasks.values import is_null, without_padding

if TYPE_CHECKING:
    from beam_llm.tasks.images import Images
    from beam_llm.tasks.templates import Template

_PASSED_AS_NAMED = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty"),
    *("seed", "stop", "n", "logprobs", "tools", "chat_template_kwargs", "extra_body"),
)
# A table often holds these as JSON text, since their shape differs from row to row.
_NESTED_PARAMETERS = (
    *("tools", "tool_choice", "response_format", "structured_outputs"),
    *("chat_template_kwargs", "logit_bias", "documents", "extra_body"),
)
_TEXT_OPTIONS = ("prompt_column", "prompt_template", "system_prompt", "field_columns")


@dataclass(frozen=True)
class Prompter:
    api: Api
    fields: dict[str, Any]
    """The request fields that all rows share."""
    prompt_column: str
    messages_column: str | None
    params_column: str | None
    template: "Template | None"
    system: "Template | None"
    # Not in the repr, which names stored run records.
    has_formatter: bool = field(default=False, repr=False)
    images: "Images | None" = field(default=None, repr=False)
    truncator: Truncator | None = field(default=None, repr=False)

    @classmethod
    def of(cls, spec: GenerateSpec, schema: OutputSchema | None, stored_template: str | None) -> Self:
        """`stored_template` is the model's own, for when the options name no prompt."""
        constants: dict[str, Any] = {"output_schema": schema.prompt_text} if schema else {}
        if schema and schema.choices:
            constants["output_choices"] = list(schema.choices)
        source = spec.text_of("prompt_template")
        if source is None and not spec.given("prompt_column", "messages_column"):
            source = stored_template
        system = spec.text_of("system_prompt")

        given = {name: value for name in _PASSED_AS_NAMED if (value := getattr(spec, name)) is not None}
        fields = flatten_params(
            _in_api_terms({"max_tokens": spec.max_new_tokens, **given}, spec.api), spec.api
        )
        if schema and (clash := fields.keys() & {"response_format", "structured_outputs"}):
            raise ConfigurationError(f"extra_body sets {clash.pop()} beside a schema. Give one of them.")
        prompter = cls(
            spec.api,
            {**fields, **(schema.constraint if schema else {})},
            spec.prompt_column,
            spec.messages_column,
            spec.params_column,
            None if source is None else _template(source, "prompt_template", constants, spec),
            _template(system, "system_prompt", constants, spec) if system else None,
            has_formatter=spec.output_formatter is not None,
            images=_images(spec),
        )
        prompter.columns()  # Parses the templates.
        parts = [part for part in (prompter.template, prompter.system) if part]
        varies = spec.temperature != 0 or spec.image_columns or not all(part.is_constant() for part in parts)
        if prompter.template and not varies:
            raise ConfigurationError(
                "prompt_template uses no column, so every row would get the same answer. "
                "Write a column in double braces: {{ name }}."
            )
        return prompter

    def with_truncator(self, spec: GenerateSpec, engine: EngineSpec) -> Self:
        """Unchanged unless its text shows `truncate_column`."""
        column = spec.truncate_column
        if not column or not (self.columns().get(column) in _TEXT_OPTIONS or self.columns_read is None):
            return self
        if spec.image_columns:
            raise ConfigurationError(
                "truncate_column cannot leave room for image_columns, since only the server can count an "
                "image's tokens. Cut the text in the template, as in {{ text[:4000] }}."
            )
        answer_tokens = 1 if spec.choice_probabilities else self.fields.get("max_tokens", 0)
        return replace(self, truncator=Truncator.of(column, engine, self.api, answer_tokens))

    def columns(self) -> dict[str, str]:
        """Each column that it reads, with the option that names it."""
        columns = dict.fromkeys(self.images.columns if self.images else (), "image_columns")
        columns |= {name: t.option for t in (self.system, self.template) if t for name in t.columns()}
        columns |= dict.fromkeys(self.field_columns, "field_columns")
        if self.messages_column:
            columns[self.messages_column] = "messages_column"
        elif not self.template:
            columns[self.prompt_column] = "prompt_column"
        if self.params_column:
            columns[self.params_column] = "params_column"
        if self.truncator:
            columns.setdefault(self.truncator.column, "truncate_column")
        return columns

    @property
    def field_columns(self) -> tuple[str, ...]:
        """Those that `{{ fields }}` shows, in order. Empty if no template has it."""
        return next((t.field_columns for t in (self.system, self.template) if t and t.field_columns), ())

    def columns_before_fields(self) -> list[str]:
        """Rows that differ in one of these share no field, whatever their order."""
        before: list[str] = []
        for template in filter(None, (self.system, self.template)):
            names = replace(template, field_columns=()).columns()
            before += self.images.columns if self.images and template is self.template else ()
            if template.field_columns:
                return before + names[: names.index("fields")]
            before += names
        return before

    def with_field_order(self, order: tuple[str, ...]) -> Self:
        system, template = (
            replace(t, field_columns=order) if t and t.field_columns else t
            for t in (self.system, self.template)
        )
        return replace(self, system=system, template=template)

    @functools.cached_property
    def columns_read(self) -> list[str] | None:
        """None for all: through `row`, a template can reach columns that it does not name."""
        reads_all = any(template.reads_whole_row() for template in (self.template, self.system) if template)
        return None if reads_all else list(self.columns())

    def request(self, values: Mapping[str, Any]) -> Request:
        """For counting tokens: images are names, and `params` are the row's own alone. Raises `RowError`."""
        return Request(self._named_prompt(self.fit(values)), self.params(values))

    def fit(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """`values` itself, unless `truncate_column` has to be cut. Raises `RowError`."""
        if not self.truncator:
            return values
        fields = {**self.fields, **self.params(values)}
        preferred = fields.get("max_completion_tokens")
        answer_tokens = preferred if type(preferred) is int else fields.get("max_tokens", 0)
        return self.truncator.fit(values, self._named_prompt, fields, answer_tokens)

    def valid_prompts(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Any]:
        for values in rows:
            with suppress(RowError):
                yield self.prompt(self.fit(values))

    def prompt(self, values: Mapping[str, Any]) -> Prompt:
        """Its images are not read yet. Raises `RowError`."""
        if self.messages_column:
            messages = to_messages(_required(values, self.messages_column), self.messages_column)
        else:
            text = self.template.render(values) if self.template else _text(values, self.prompt_column)
            if not text or text.isspace():
                raise RowError("invalid_input", "the prompt is empty.")
            if self.api == "completions":
                return text
            messages = [{"role": "user", "content": text}]
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system.render(values)})
        return self.images.add_parts(messages, values) if self.images else messages

    def _named_prompt(self, values: Mapping[str, Any]) -> Prompt:
        prompt: Any = self.prompt(values)
        return self.images.with_names(prompt) if self.images else prompt

    def params(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not self.params_column or is_null(given := values.get(self.params_column)) or given == "":
            return {}
        params = parsed(given, self.params_column)
        if isinstance(params, list) and all(isinstance(pair, tuple) for pair in params):
            params = dict(params)
        if not isinstance(params, Mapping):
            raise RowError("invalid_input", f'"{self.params_column}" is not a mapping of parameters.')
        fields = row_params(_in_api_terms(_parse_nested(without_padding(params)), self.api), self.api)
        if not self.has_formatter and (unread := self._unread_result(fields)):
            raise self._needs_formatter(unread)
        limit = fields.get("max_tokens", 1)
        if not isinstance(limit, int | float) or not 0 < limit < 2**31 or limit % 1:
            raise RowError("invalid_input", f"max_tokens must be a whole number above 0, not {limit!r}.")
        return {**fields, "max_tokens": int(limit)} if "max_tokens" in fields else fields

    def check_engine(self, engine: Engine) -> None:
        """Raises `ConfigurationError` if it takes no images, or shorter prompts than rows are cut to."""
        for part in (self.images, self.truncator):
            if part:
                part.check_engine(engine)

    def refuse_tool_calls(self, answers: list[Any], replies: Sequence[Reply]) -> list[Any]:
        """Fails each row whose own tools were called, unless a formatter reads the call."""
        if self.has_formatter or not self.params_column:
            return answers
        error = self._needs_formatter("tools")
        return [
            error if first_choice(reply.body or {}).tool_calls else answer
            for answer, reply in zip(answers, replies, strict=True)
        ]

    def _needs_formatter(self, parameter: str) -> RowError:
        lost = f'"{self.params_column}" sets {parameter}, whose result has no column.'
        return RowError("invalid_input", f"{lost} Give an output_formatter to read it.")

    def _unread_result(self, fields: Mapping[str, Any]) -> str | None:
        """A row's parameter that asks for more than the output's columns hold."""
        asks = {
            "n": fields.get("n", 1) not in (1, "1"),
            "logprobs": fields.get("logprobs", False) is not False and "logprobs" not in self.fields,
            "prompt_logprobs": "prompt_logprobs" in fields,
        }
        return next((name for name, is_asked in asks.items() if is_asked), None)


def columns_read(prompters: Iterable[Prompter]) -> list[str] | None:
    """Those that any of them reads. None for all."""
    each = [prompter.columns_read for prompter in prompters]
    return None if None in each else list(dict.fromkeys(name for names in each for name in names or ()))


def _template(source: str, option: str, constants: Mapping[str, Any], spec: GenerateSpec) -> "Template":
    from beam_llm.tasks.templates import Template  # Jinja is slow to load, and many jobs have no template.

    template = Template(source, option, constants)
    return template.with_fields(spec.field_columns) if spec.field_columns else template


def _images(spec: GenerateSpec) -> "Images | None":
    if not spec.given("image_columns", "image_root", "image_hosts"):
        return None
    from beam_llm.tasks.images import Images  # It loads Pillow.

    return Images.of(spec)


def _in_api_terms(params: dict[str, Any], api: Api) -> dict[str, Any]:
    """Our options' spelling is good in a row's parameters too."""
    if "max_new_tokens" in params:
        params["max_tokens"] = params.pop("max_new_tokens")
    if api == "chat" and type(params.get("logprobs")) is int:
        params.update(top_logprobs=params["logprobs"], logprobs=True)
    return params


def _required(values: Mapping[str, Any], column: str) -> Any:
    if type(value := values.get(column)) is not str and is_null(value):
        state = "null." if column in values else f"missing.{did_you_mean(column, map(str, values))}"
        raise RowError("invalid_input", f'"{column}" is {state}')
    return value


def _text(values: Mapping[str, Any], column: str) -> str:
    if not isinstance(value := _required(values, column), str):
        raise RowError(
            "invalid_input",
            f'"{column}" holds {type(value).__name__}, not text. Use prompt_template or messages_column.',
        )
    return value


def _parse_nested(params: dict[str, Any]) -> dict[str, Any]:
    for name in _NESTED_PARAMETERS:
        text = params.get(name)
        if isinstance(text, str) and (name != "tool_choice" or text.lstrip()[:1] in ("{", "")):
            params[name] = parsed(text.strip() or "null", name)
            params = without_padding(params)
    return {**params, "tools": to_tools(params["tools"])} if "tools" in params else params
