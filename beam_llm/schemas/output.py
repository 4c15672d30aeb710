"""A compiled schema: what to ask the server for, and how to read its answer without trusting it."""

import abc
import json
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.schemas.arrow import Document
from beam_llm.schemas.dialects import dialects, request_forms
from beam_llm.schemas.paths import at, child
from beam_llm.schemas.values import coerce

_STRING_START = r'"(?:[^"\\]|\\.)*+'
# Whole tokens of JSON, and then perhaps the start of one more.
_JSON_START = re.compile(
    rf'(?:[\s{{}}\[\]:,]|{_STRING_START}"|-?[0-9][0-9.eE+-]*+|true|false|null)*+'
    rf"(?:{_STRING_START}\\?|-|t|tr|tru|f|fa|fal|fals|n|nu|nul)?",
    re.DOTALL,
)
_FIRST_CHARACTERS = {"object": "{", "array": "[", "string": '"', "boolean": "tf", "null": "n"}
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class OutputSchema(abc.ABC):
    """The type of a job's answers. It pickles without the user's modules."""

    arrow_type: pa.DataType
    constraint: dict[str, Any]
    """Request fields, as fingerprints hold them. What is sent is one of `constraint_forms`."""
    prompt_text: str
    """The schema for the model to read, which a constraint does not let it do."""
    choices: tuple[str, ...] | None

    @abc.abstractmethod
    def constraint_forms(self) -> list[dict[str, Any]]:
        """Ways to ask a server for `constraint`, best first."""

    @abc.abstractmethod
    def loss_in(self, form: dict[str, Any]) -> str | None:
        """What the user should know if a server takes only this one of `constraint_forms`."""

    @abc.abstractmethod
    def parse(self, text: str) -> Any:
        """The value that `coerce` gives for a valid answer. Any other raises `RowError("invalid_output")`."""

    @abc.abstractmethod
    def could_start(self, text: str) -> bool:
        """Whether a cut-off answer looks constrained. It tells prose from an answer, and no more."""


@dataclass(frozen=True)
class Labels(OutputSchema):
    """An answer is a bare label, so that its first token's probability is about the label, not a quote.

    Only vLLM can be asked for that. Other servers are asked for a JSON string, so both are read.
    """

    choices: tuple[str, ...]

    def constraint_forms(self) -> list[dict[str, Any]]:
        return [self.constraint, *request_forms({"type": "string", "enum": list(self.choices)})]

    def loss_in(self, form: dict[str, Any]) -> str | None:
        if form == self.constraint:
            return None
        return "The server cannot give bare labels, so it is asked for them as JSON strings."

    def parse(self, text: str) -> str:
        if text in self.choices:
            return text
        with suppress(ValueError, RecursionError):
            if (label := json.loads(text)) in self.choices:
                return label
        raise _invalid(f"{reprlib.repr(text)} is not one of the choices: {self.prompt_text}")

    def could_start(self, text: str) -> bool:
        quoted = (json.dumps(each, ensure_ascii=escape) for each in self.choices for escape in (False, True))
        is_bare = any(choice.startswith(text) for choice in self.choices)
        return is_bare or any(choice.startswith(text.strip()) for choice in quoted)


@dataclass(frozen=True)
class JsonAnswers(OutputSchema):
    """An answer is JSON. It is checked against `document`, which may say more than the constraint."""

    document: Document
    make_instance: Callable[[str], Any] | None = None
    """Runs a pydantic type's own validators on the text."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_validator"}

    @cached_property
    def _validator(self) -> Any:
        from beam_llm.schemas.drafts import standardize
        from beam_llm.schemas.validator import validator_of

        return validator_of(standardize(self.document))

    @property
    def _enforced(self) -> Document:
        return self.constraint["response_format"]["json_schema"]["schema"]

    def constraint_forms(self) -> list[dict[str, Any]]:
        forms = [form for schema in dialects(self._enforced) for form in request_forms(schema)]
        return [form for index, form in enumerate(forms) if form not in forms[:index]]

    def loss_in(self, form: dict[str, Any]) -> str | None:
        if any(form in request_forms(schema) for schema in dialects(self._enforced)[:-1]):
            return None
        return "The server cannot enforce the schema's patterns, so they are only validated."

    def parse(self, text: str) -> Any:
        try:
            answer = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise _invalid(f"the answer is not valid JSON: {error}") from None
        try:
            self._validate(answer)
            # Also before pydantic, which would drop unknown keys and surplus digits without a word.
            value = coerce(answer, self.arrow_type)
            if self.make_instance:
                return coerce(self._instance(text), self.arrow_type, is_instance=True)
            return value
        except ConfigurationError:
            raise
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise _invalid(str(error)) from None

    def _validate(self, answer: Any) -> None:
        from jsonschema.exceptions import best_match

        if error := best_match(self._validator.iter_errors(answer)):
            message = error.message.replace(repr(error.instance), reprlib.repr(error.instance), 1)
            raise ValueError(at(reduce(child, error.absolute_path, ""), message))

    def _instance(self, text: str) -> Any:
        assert self.make_instance
        try:
            return self.make_instance(text)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(at(reduce(child, first["loc"], ""), first["msg"])) from None
        except ConfigurationError:
            raise
        except Exception as error:  # pydantic lets a validator's other exceptions through.
            raise ValueError(f"a validator raised {type(error).__name__}: {error}") from None

    def could_start(self, text: str) -> bool:
        start, schema = text.lstrip(), self._enforced
        fits = any(_opens(branch, start) for branch in schema.get("anyOf", [schema]))
        return fits and bool(_JSON_START.fullmatch(start))


def _opens(schema: Document, start: str) -> bool:
    """Whether a value of `schema` can have the first character, and the first key, of `start`."""
    if "type" in schema and start[:1] not in _FIRST_CHARACTERS.get(schema["type"], "-0123456789"):
        return False
    key = re.match(r'\{\s*"([^"\\]*)"', start)
    return not key or "properties" not in schema or key[1] in schema["properties"]


def _invalid(message: str) -> RowError:
    shortened = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."
    return RowError("invalid_output", shortened)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f'the key "{key}" occurs twice')
        members[key] = value
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a finite number")


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_refuse_constant)
