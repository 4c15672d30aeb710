"""The one walk over a value of an Arrow type. A rule says what to check or convert on the way.

pyarrow's own conversion is too kind to serve as a check: it drops unknown keys, stores 1.5 as the
integer 1, and "ab" as ["a", "b"]. A walk is built once for a type, so no value pays for inspecting it.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

Convert = Callable[[Any], Any]
Rule = Callable[[pa.DataType, Convert], Convert]
"""Gives the conversion of a type's non-null values. Its second argument converts their members.

That takes a list and gives a list, takes a map and gives its pairs, and takes a struct and gives the
declared fields that are not null. For any other type it changes nothing.
"""

CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, ArithmeticError)

_Built = TypeVar("_Built")
_MOST_CACHED = 256


class FieldError(ValueError):
    """A member of a nested value does not fit. The message starts with its path, such as `items[2].price`."""

    def __init__(self, step: str, error: Exception) -> None:
        self.path: str = step + (error.path if isinstance(error, FieldError) else "")
        self.reason: str = error.reason if isinstance(error, FieldError) else str(error)
        super().__init__(f"{self.path.removeprefix('.')}: {self.reason}")


def walker(type_: pa.DataType, rule: Rule) -> Convert:
    """A function that applies `rule` at every level of a value, or raises one of `CONVERSION_ERRORS`."""
    convert = _build(type_, rule)
    return lambda value: None if value is None else convert(value)


def cache_by_identity(build: Callable[[Any], _Built]) -> Callable[[Any], _Built]:
    """A cache for a function of a type or a schema. Hashing one costs more than converting a row."""
    known: dict[int, tuple[Any, _Built]] = {}

    def cached(key: Any) -> _Built:
        if (found := known.get(id(key))) is None:
            if len(known) >= _MOST_CACHED:
                known.clear()
            found = known[id(key)] = key, build(key)  # Holding the key keeps its id from being reused.
        return found[1]

    return cached


def is_list(type_: pa.DataType) -> bool:
    """Whether the type is any of Arrow's layouts of a list."""
    return pa.types.is_nested(type_) and hasattr(type_, "value_field") and not pa.types.is_map(type_)


def cannot_store(value: Any, type_: pa.DataType) -> TypeError:
    return TypeError(f"a value of type {type(value).__name__} cannot be stored as {type_}")


def unchanged(value: Any) -> Any:
    return value


def _build(type_: pa.DataType, rule: Rule) -> Convert:
    if pa.types.is_dictionary(type_):
        return _build(type_.value_type, rule)
    if pa.types.is_struct(type_):
        return rule(type_, _fields(type_, rule))
    if pa.types.is_map(type_):
        return rule(type_, _pairs(type_, rule))
    return rule(type_, _items(type_, rule) if is_list(type_) else unchanged)


def _fields(type_: pa.DataType, rule: Rule) -> Convert:
    fields = [(field.name, _build(field.type, rule)) for field in type_]

    def walk(value: Any) -> dict[str, Any]:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise cannot_store(value, type_)
        converted = {}
        for name, convert in fields:
            if (member := value.get(name)) is not None:
                try:
                    converted[name] = convert(member)
                except CONVERSION_ERRORS as error:
                    raise FieldError(f".{name}", error) from None
        return converted

    return walk


def _items(type_: pa.DataType, rule: Rule) -> Convert:
    convert, size = _build(type_.value_type, rule), getattr(type_, "list_size", None)

    def walk(value: Any) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"):
                raise cannot_store(value, type_)
            value = value.tolist()  # A vector from `Embed`.
        if size is not None and len(value) != size:
            raise ValueError(f"expected {size} items, got {len(value)}")
        converted: list[Any] = []
        try:
            for item in value:
                converted.append(None if item is None else convert(item))
        except CONVERSION_ERRORS as error:
            raise FieldError(f"[{len(converted)}]", error) from None
        return converted

    return walk


def _pairs(type_: pa.DataType, rule: Rule) -> Convert:
    convert_key, convert_item = walker(type_.key_type, rule), walker(type_.item_type, rule)

    def walk(value: Any) -> list[tuple[Any, Any]]:
        pairs = list(value.items()) if isinstance(value, Mapping) else value
        if not isinstance(pairs, list) or not all(
            isinstance(p, (list, tuple)) and len(p) == 2 for p in pairs
        ):
            raise cannot_store(value, type_)
        converted = []
        for key, item in pairs:
            try:
                if (stored_key := convert_key(key)) is None:
                    raise ValueError("a map's key cannot be null")
                converted.append((stored_key, convert_item(item)))
            except CONVERSION_ERRORS as error:
                # The key may be the lone surrogate that does not fit, and the message is stored too.
                raise FieldError(f".{str(key).encode(errors='backslashreplace').decode()}", error) from None
        return converted

    return walk
