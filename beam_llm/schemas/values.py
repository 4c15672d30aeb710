"""Holds answers and the results of formatters to Arrow types."""

import dataclasses
import datetime
import decimal
import enum
import functools
import math
import re
import reprlib
import struct
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from beam_llm.core.arrow import check_text, integer_range, is_bytes, is_list, is_text
from beam_llm.core.errors import did_you_mean
from beam_llm.core.walk import Convert, cache_by_identity, walker
from beam_llm.schemas.arrow import INTEGER_PATTERN

_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# Python would cut a seventh decimal off without a word.
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6}0*)?([Zz]|[+-][0-9]{2}:[0-9]{2})?"
_DECIMAL = r"-?[0-9]+(\.[0-9]+)?"
_JSON_OBJECT, _JSON_ARRAY = pa.map_(pa.string(), pa.json_()), pa.list_(pa.json_())
_PLAIN_TYPES = frozenset({str, int, float, bool, dict, list})
_TEXT_PACKAGES = ("uuid", "pathlib", "ipaddress", "pydantic", "pydantic_core")


def coerce(value: Any, arrow_type: pa.DataType, *, is_instance: bool = False) -> Any:
    """`value` as the plain Python value of `arrow_type`, or a `ValueError` that says where it differs.

    A struct is a dict with every field, a map is a list of pairs, and JSON is its parsed value.
    None fits any type. No conversion loses anything, but for a number's rounding to a float.

    `is_instance` says that pydantic built `value` from an answer that has passed. Its defaults may then
    be NaN or infinite, and fields that the class hides from its schema are left out.
    """
    try:
        return _walkers(arrow_type)[is_instance](value)
    except RecursionError:
        raise ValueError("the value contains itself, or is nested too deeply") from None


@cache_by_identity
def _walkers(arrow_type: pa.DataType) -> list[Convert]:
    return [walker(arrow_type, functools.partial(_rule, is_instance)) for is_instance in (False, True)]


def _rule(is_instance: bool, arrow_type: pa.DataType, members: Convert) -> Convert:
    convert: Convert
    if pa.types.is_struct(arrow_type):
        convert = functools.partial(_struct, dict.fromkeys(arrow_type.names), members, is_instance)
    elif pa.types.is_map(arrow_type):
        convert = functools.partial(_map, pa.types.is_integer(arrow_type.key_type), members)
    elif is_list(arrow_type):
        convert = functools.partial(_list, members)
    elif isinstance(arrow_type, pa.JsonType):
        convert = _json
    else:
        rule = next((rule for is_kind, rule in _RULES if is_kind(arrow_type)), _other)
        convert = functools.partial(
            _scalar, _any_float if is_instance and rule is _float else rule, arrow_type
        )

    def unwrapped(value: Any) -> Any:
        if type(value) not in _PLAIN_TYPES and (value := _unwrap(value)) is None:
            return None
        return convert(value)

    return unwrapped


def _scalar(rule: Callable[[Any, pa.DataType], Any], arrow_type: pa.DataType, value: Any) -> Any:
    try:
        return rule(value, arrow_type)
    except TypeError:
        raise _mismatch(value, str(arrow_type)) from None
    except (ValueError, ArithmeticError) as error:
        raise ValueError(f"{_show(value)} is not a valid {arrow_type}: {error}") from None


def _show(value: Any) -> str:
    return "a huge integer" if isinstance(value, int) and value.bit_length() > 512 else reprlib.repr(value)


def _mismatch(value: Any, expected: str) -> ValueError:
    return ValueError(f"expected {expected}, got {type(value).__name__} {_show(value)}")


def _unwrap(value: Any) -> Any:
    """The value inside an enum member, a root model, or one of numpy's or Arrow's own types."""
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


def _fields_of(value: Any, wanted: Collection[str]) -> Mapping[Any, Any] | None:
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


def _struct(empty: dict[str, None], members: Convert, allows_others: bool, value: Any) -> dict[str, Any]:
    if (fields := _fields_of(value, empty)) is None:
        raise _mismatch(value, f"an object with the fields {', '.join(empty)}")
    if not (fields.keys() <= empty.keys() or allows_others):
        name = next(name for name in fields if name not in empty)
        raise ValueError(f'"{name}" is not in the schema.{did_you_mean(str(name), empty)}')
    return empty | members(fields)


def _list(members: Convert, value: Any) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        if not isinstance(value, Set):
            raise _mismatch(value, "a list")
        # Hash order would differ from one worker to the next.
        value = sorted(
            value, key=lambda item: (item, "") if isinstance(item, int | float) else (0, repr(item))
        )
    return members(value)


def _map(has_integer_keys: bool, members: Convert, value: Any) -> list[tuple[Any, Any]]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise _mismatch(value, "a mapping")
    if has_integer_keys:  # JSON's keys are always text.
        pairs = [
            (int(key) if isinstance(key, str) and re.fullmatch(INTEGER_PATTERN, key) else key, item)
            for key, item in pairs
        ]
    entries = members(pairs)
    if len({repr(key) for key, _ in entries}) < len(entries):
        raise ValueError("the keys must differ")
    return entries


def _json(value: Any) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, float):
        return _scalar(_float, pa.float64(), value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return to_jsonable_python(value)
    if (fields := _fields_of(value, ())) is not None:
        keys = (str(key) if type(key) is int else key for key in map(_unwrap, fields))
        return dict(coerce(list(zip(keys, fields.values(), strict=True)), _JSON_OBJECT))
    if isinstance(value, list | tuple | Set):
        return coerce(value, _JSON_ARRAY)
    if (text := _as_text(value)) is None:
        raise _mismatch(value, "something that JSON can hold")
    return check_text(text)


def _as_text(value: Any) -> str | None:
    """The text of a string, or of a thing that is only ever written as one: a UUID, a URL, a path."""
    if isinstance(value, str):
        return str.__str__(value)
    if type(value).__module__.partition(".")[0] in _TEXT_PACKAGES:
        text = to_jsonable_python(value, fallback=lambda unknown: None)
        return text if isinstance(text, str) else None
    return to_jsonable_python(value) if isinstance(value, datetime.timedelta) else None


def _require(value: Any, kinds: Any, but_not: Any = ()) -> Any:
    if not isinstance(value, kinds) or isinstance(value, but_not):
        raise TypeError
    return value


def _integer(value: Any, arrow_type: pa.DataType) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if (number := int(_require(value, int, but_not=bool))) not in integer_range(arrow_type):
        raise ValueError("it is out of range")
    return number


def _any_float(value: Any, arrow_type: pa.DataType) -> float:
    number = float(_require(value, int | float | decimal.Decimal, but_not=bool))
    struct.pack({16: "<e", 32: "<f", 64: "<d"}[arrow_type.bit_width], number)  # Raises if it is too large.
    return number


def _float(value: Any, arrow_type: pa.DataType) -> float:
    if not math.isfinite(number := _any_float(value, arrow_type)):
        raise ValueError("it is not finite")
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


def _other(value: Any, arrow_type: pa.DataType) -> Any:
    return pa.scalar(value, arrow_type).as_py()


_RULES: tuple[tuple[Callable[[pa.DataType], bool], Callable[[Any, pa.DataType], Any]], ...] = (
    (is_text, lambda value, _: check_text(_require(_as_text(value), str))),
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
