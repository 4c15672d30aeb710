"""Reads pydantic models, and any other Python type that pydantic knows, as JSON Schema."""

import functools
import re
from typing import Any

import pyarrow as pa
from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from beam_llm.schemas.arrow import INTEGER_PATTERN, Document, decimal_schema
from beam_llm.schemas.paths import child, refusal
from beam_llm.schemas.values import coerce
from beam_llm.user_code import Portable, portable

_DEFAULT = "x-default"


def describe(python_type: Any) -> Document:
    """The JSON Schema of what `python_type` accepts."""
    try:
        return TypeAdapter(python_type).json_schema(schema_generator=_Generator)
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        reason = error.message.splitlines()[0].rstrip(".")
        raise refusal("", f"has no JSON form: {reason}. Use types that JSON can hold.") from None


def check_defaults(python_type: Any, arrow_type: pa.DataType) -> None:
    """Refuses a default that its column cannot hold. It would fail each answer that omits the field."""
    from beam_llm.schemas.drafts import standardize

    document = TypeAdapter(python_type).json_schema(schema_generator=_DefaultsGenerator)
    _check_defaults(standardize(document), arrow_type, "")


def _check_defaults(schema: Any, arrow_type: pa.DataType, path: str) -> None:
    if not isinstance(schema, dict):
        return
    if callable(make_default := schema.get(_DEFAULT)):
        try:
            coerce(make_default(), arrow_type, is_instance=True)
        except Exception as error:  # A factory is the user's code.
            cure = "Change the default or the type."
            if pa.types.is_timestamp(arrow_type) and arrow_type.tz:
                cure = (
                    "Give it a time zone, as datetime.now(UTC) does, or declare it as pydantic.NaiveDatetime."
                )
            raise refusal(path, f"has a default that its column cannot hold: {error}. {cure}") from None
    for option in (*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())):
        _check_defaults(option, arrow_type, path)
    # Inside a JSON column, everything is JSON.
    fields = {field.name: field.type for field in arrow_type} if pa.types.is_struct(arrow_type) else {}
    for name, field in schema.get("properties", {}).items():
        _check_defaults(field, fields.get(name, pa.json_()), child(path, name))
    item_type = getattr(arrow_type, "item_type", getattr(arrow_type, "value_type", pa.json_()))
    items = [*schema.get("prefixItems", ()), *schema.get("patternProperties", {}).values()]
    for item in (*items, schema.get("items"), schema.get("additionalProperties")):
        _check_defaults(item, item_type, f"{path}[]")


def validator(python_type: Any) -> Portable:
    """A function from JSON text to an instance, which runs the type's own validators on any worker."""
    return portable(functools.partial(_validate, TypeAdapter(python_type).validator))


def _validate(compiled: Any, text: str) -> Any:
    return compiled.validate_json(text)


class _Generator(GenerateJsonSchema):
    """Keeps what the column's type depends on, and pydantic's own JSON Schema leaves out."""

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that repeats the field's name only lengthens the prompt."""
        return False

    def decimal_schema(self, schema: Any) -> Document:
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if places is None:
            # Any of the digits may come before the point.
            return decimal_schema(min(38, (digits or 38) + 9), 9)
        return decimal_schema(digits or 38, places)

    def datetime_schema(self, schema: Any) -> Document:
        is_naive = schema.get("tz_constraint") == "naive"
        return {"type": "string", "format": "date-time-local" if is_naive else "date-time"}

    def str_schema(self, schema: Any) -> Document:
        document = super().str_schema(schema)
        try:
            re.compile(document.get("pattern", ""))
        except re.error:
            del document["pattern"]  # It is in Rust's dialect, and pydantic will check it.
        return document

    def dict_schema(self, schema: Any) -> Document:
        document = super().dict_schema(schema)
        keys = self.resolve_ref_schema(self.generate_inner(schema.get("keys_schema", {"type": "any"})))
        if keys.get("type") == "integer":
            document["propertyNames"] = {"type": "string", "format": "int64", "pattern": INTEGER_PATTERN}
        elif keys.get("type", "string") != "string":
            raise refusal("", f"has a dict with {keys['type']} keys. Use str or int keys.")
        return document


class _DefaultsGenerator(_Generator):
    """Gives each field a function that makes its default, unless pydantic would first change that."""

    def default_schema(self, schema: Any) -> Document:
        document = self.generate_inner(schema["schema"])
        if schema.get("validate_default", self._config.validate_default) or schema.get(
            "default_factory_takes_data"
        ):
            return document
        return {**document, _DEFAULT: lambda: schema.get("default_factory", lambda: schema.get("default"))()}
