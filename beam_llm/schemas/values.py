"""Holds Python values to Arrow types.

pyarrow's own conversion is too kind for this: it drops unknown keys, and stores 1.5 as the integer 1.
"""

import dataclasses
import datetime
import decimal
import enum
import math
import re
import reprlib
import struct
from collections.abc import Callable, Mapping, Set
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from beam_llm.core.errors import did_you_mean
from beam_llm.schemas.arrow import INTEGER_PATTERN, integer_range, is_bytes, is_list, is_text
from beam_llm.schemas.paths import at, child

_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# Python would cut a seventh decimal off without a word.
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6}0*)?([Zz]|[+-][0-9]{2}:[0-9]{2})?"
_DECIMAL = r"-?[0-9]+(\.[0-9]+)?"
_JSON = pa.json_()


def coerce(value: Any, arrow_type: pa.DataType) -> Any:
    """`value` as the plain Python value of `arrow_type`, or a `ValueError` that says where it differs.

    A struct is a dict with every field, a map is a list of pairs, and JSON is its parsed value.
    None fits any type. No conversion loses anything, but for a number's rounding to a float.
    """
    try:
        return _coerce(value, arrow_type, "")
    except RecursionError:
        raise ValueError("the value contains itself, or is nested too deeply") from None


def _coerce(value: Any, arrow_type: pa.DataType, path: str) -> Any:
    value = _unwrap(value)
    if value is None:
        return None
    if pa.types.is_struct(arrow_type):
        return _struct(value, arrow_type, path)
    if pa.types.is_map(arrow_type):
        return _map(value, arrow_type, path)
    if is_list(arrow_type):
        return _list(value, arrow_type, path)
    if isinstance(arrow_type, pa.JsonType):
        return _json(value, path)
    try:
        return _rule(arrow_type)(value, arrow_type)
    except TypeError:
        raise _mismatch(value, str(arrow_type), path) from None
    except (ValueError, ArithmeticError) as error:
        reason = "it has a lone surrogate" if isinstance(error, UnicodeError) else error
        raise ValueError(at(path, f"{_show(value)} is not a valid {arrow_type}: {reason}")) from None


def _show(value: Any) -> str:
    return "a huge integer" if isinstance(value, int) and value.bit_length() > 512 else reprlib.repr(value)


def _mismatch(value: Any, expected: str, path: str) -> ValueError:
    return ValueError(at(path, f"expected {expected}, got {type(value).__name__} {_show(value)}"))


def _unwrap(value: Any) -> Any:
    """The value inside an enum member, a root model, or one of numpy's or Arrow's own types."""
    if type(value) in (str, int, float, bool, dict, list):
        return value
    if isinstance(value, enum.Enum):
        return _unwrap(value.value)
    if isinstance(value, RootModel):
        return _unwrap(value.root)
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        # Finer than microseconds, numpy would give a bare count.
        if value.dtype == "datetime64[ns]" and (value.astype("datetime64[us]") == value).all():
            value = value.astype("datetime64[us]")
        return value.tolist()
    return value


def _members(value: Any, wanted: list[str]) -> Mapping[Any, Any] | None:
    """An object's fields by name, or None if it has none. An alias is used where it is `wanted`."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, BaseModel) or hasattr(value, "__pydantic_fields__"):
        members = dict(getattr(value, "model_extra", None) or {})
        for name, field in type(value).__pydantic_fields__.items():
            aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
            members[next((key for key in (*aliases, field.alias) if key in wanted), name)] = getattr(
                value, name
            )
        computed = getattr(type(value), "model_computed_fields", ())
        return members | {name: getattr(value, name) for name in computed if name in wanted}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _struct(value: Any, arrow_type: pa.DataType, path: str) -> dict[str, Any]:
    names = arrow_type.names
    if (members := _members(value, names)) is None:
        raise _mismatch(value, f"an object with the fields {', '.join(names)}", path)
    for name in members:
        if name not in names:
            raise ValueError(at(path, f'"{name}" is not in the schema.{did_you_mean(str(name), names)}'))
    return {f.name: _coerce(members.get(f.name), f.type, child(path, f.name)) for f in arrow_type}


def _list(value: Any, arrow_type: pa.DataType, path: str) -> list[Any]:
    if isinstance(value, Set):
        # Hash order would differ from one worker to the next.
        value = sorted(
            value, key=lambda item: (item, "") if isinstance(item, int | float) else (0, repr(item))
        )
    if not isinstance(value, list | tuple):
        raise _mismatch(value, "a list", path)
    if len(value) != getattr(arrow_type, "list_size", len(value)):
        raise ValueError(at(path, f"expected {arrow_type.list_size} items, got {len(value)}"))
    item_type = arrow_type.value_type
    return [_coerce(item, item_type, child(path, index)) for index, item in enumerate(value)]


def _map(value: Any, arrow_type: pa.DataType, path: str) -> list[tuple[Any, Any]]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise _mismatch(value, "a mapping", path)
    entries, seen = [], set()
    for key, item in pairs:
        place = child(path, str(key))
        if pa.types.is_integer(arrow_type.key_type) and isinstance(key, str):
            key = int(key) if re.fullmatch(INTEGER_PATTERN, key) else key  # JSON's keys are always text.
        key = _coerce(key, arrow_type.key_type, place)
        if key is None or repr(key) in seen:
            raise ValueError(at(place, "a map's keys must differ, and not be null"))
        seen.add(repr(key))
        entries.append((key, _coerce(item, arrow_type.item_type, place)))
    return entries


def _json(value: Any, path: str) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, float):
        return _coerce(value, pa.float64(), path)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return to_jsonable_python(value)
    if (members := _members(value, [])) is not None:
        keys = [_unwrap(key) for key in members]
        names = [_coerce(str(key) if type(key) is int else key, pa.string(), path) for key in keys]
        if None in names or len(set(names)) < len(names):
            raise ValueError(at(path, "an object's keys must differ, and not be null"))
        items = zip(names, members.values(), strict=True)
        return {name: _coerce(item, _JSON, child(path, name)) for name, item in items}
    if isinstance(value, list | tuple | Set):
        return _list(value, pa.list_(_JSON), path)
    if (text := _as_text(value)) is None:
        raise _mismatch(value, "something that JSON can hold", path)
    return _coerce(text, pa.string(), path)


def _as_text(value: Any) -> str | None:
    """The text of a string, or of a thing that is only ever written as one: a UUID, a URL, a path."""
    if isinstance(value, str):
        return str.__str__(value)
    if type(value).__module__.partition(".")[0] in (
        "uuid",
        "pathlib",
        "ipaddress",
        "pydantic",
        "pydantic_core",
    ):
        text = to_jsonable_python(value, fallback=lambda unknown: None)
        return text if isinstance(text, str) else None
    return to_jsonable_python(value) if isinstance(value, datetime.timedelta) else None


def _require(value: Any, kinds: Any, but_not: Any = ()) -> Any:
    if not isinstance(value, kinds) or isinstance(value, but_not):
        raise TypeError
    return value


def _text(value: Any, arrow_type: pa.DataType) -> str:
    text = _require(_as_text(value), str)
    if not text.isascii():
        text.encode()
    return text


def _integer(value: Any, arrow_type: pa.DataType) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if (number := int(_require(value, int, but_not=bool))) not in integer_range(arrow_type):
        raise ValueError("it is out of range")
    return number


def _float(value: Any, arrow_type: pa.DataType) -> float:
    number = float(_require(value, int | float | decimal.Decimal, but_not=bool))
    if not math.isfinite(number):
        raise ValueError("it is not finite")
    struct.pack({16: "<e", 32: "<f", 64: "<d"}[arrow_type.bit_width], number)  # Raises if it is too large.
    return number


def _decimal(value: Any, arrow_type: pa.DataType) -> decimal.Decimal:
    if isinstance(_require(value, int | float | str | decimal.Decimal, but_not=bool), str):
        _matching(value, _DECIMAL, "12.50")
    number = decimal.Decimal(str(value))
    context = decimal.Context(prec=arrow_type.precision, traps=[])
    fitted = number.quantize(decimal.Decimal(f"1e{-arrow_type.scale}"), context=context)
    if not fitted.is_finite() or fitted != number:
        raise ValueError("it has too many digits" if number.is_finite() else "it is not finite")
    return fitted


def _matching(text: str, pattern: str, example: str) -> str:
    if not re.fullmatch(pattern, text):
        raise ValueError(f"expected the form {example}")
    return text.upper()


def _date(value: Any, arrow_type: pa.DataType) -> datetime.date:
    if isinstance(value, str):
        return datetime.date.fromisoformat(_matching(value, _DATE, "2024-12-31"))
    return _require(value, datetime.date, but_not=datetime.datetime)


def _time(value: Any, arrow_type: pa.DataType) -> datetime.time:
    if isinstance(value, str):
        value = datetime.time.fromisoformat(_matching(value, _CLOCK, "23:59:59.999999"))
    if _require(value, datetime.time).tzinfo is not None:
        raise ValueError("the column has no time zone")
    return value


def _timestamp(value: Any, arrow_type: pa.DataType) -> datetime.datetime:
    if isinstance(value, str):
        value = datetime.datetime.fromisoformat(
            _matching(value, f"{_DATE}[Tt ]{_CLOCK}", "2024-12-31T23:59:59")
        )
    if getattr(_require(value, datetime.datetime), "nanosecond", 0):
        raise ValueError("it is finer than a microsecond")
    if (value.utcoffset() is None) != (arrow_type.tz is None):
        raise ValueError("it has no time zone" if arrow_type.tz else "the column has no time zone")
    moment = datetime.datetime.combine(value.date(), value.timetz())
    return moment.astimezone(datetime.UTC) if arrow_type.tz else moment


_RULES: tuple[tuple[Callable[[pa.DataType], bool], Callable[[Any, pa.DataType], Any]], ...] = (
    (is_text, _text),
    (pa.types.is_integer, _integer),
    (pa.types.is_floating, _float),
    (pa.types.is_boolean, lambda value, _: _require(value, bool)),
    (pa.types.is_decimal, _decimal),
    (pa.types.is_date, _date),
    (pa.types.is_time, _time),
    (pa.types.is_timestamp, _timestamp),
    (pa.types.is_duration, lambda value, _: _require(value, datetime.timedelta)),
    (is_bytes, lambda value, _: bytes(_require(value, bytes | bytearray))),
)


def _rule(arrow_type: pa.DataType) -> Callable[[Any, pa.DataType], Any]:
    for is_kind, rule in _RULES:
        if is_kind(arrow_type):
            return rule
    return lambda value, _: pa.scalar(value, arrow_type).as_py()
