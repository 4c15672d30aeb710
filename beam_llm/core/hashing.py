"""The hashes that name rows and requests. Checkpoints and tables hold them, so they must not change."""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import sys
import types
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
# With their subclasses, such as the pandas types that pyarrow gives for nanoseconds.
_REPR_IS_VALUE = (
    *(str, bytes, int, float, complex, enum.Enum, decimal.Decimal, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta),
)


@dataclasses.dataclass(frozen=True)
class _Object:
    """Stands in for a value whose own `repr` has an address, or leaves out some of its content."""

    kind: str
    content: Any


def content_hash(values: Mapping[str, Any], *more: Any) -> str:
    """Equal for equal rows. Nulls are left out, so a new column changes only the rows that have it."""
    present = sorted(
        [
            (str(name), value if type(value) in _PLAIN else _by_value(value, ()))
            for name, value in values.items()
            if value is not None
        ]
    )
    return digest(ascii([present, *more]).encode()).hex()


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _by_value(value: Any, parents: tuple[int, ...]) -> Any:
    """`value` itself if its `repr` is complete and the same in every process, or else an `_Object`."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, _REPR_IS_VALUE):
        return value
    if kind is dict and _PLAIN.issuperset(map(type, (*value, *value.values()))):  # The usual nested value.
        return value
    if id(value) in parents:
        return _Object("cycle", parents.index(id(value)))
    parents = (*parents, id(value))
    if (members := _members(value)) is None:
        return _object_by_value(value, parents)
    is_plain = _PLAIN.issuperset(map(type, members))
    stable = members if is_plain else [_by_value(member, parents) for member in members]
    # The order of a set follows its members' hashes, which only numbers keep between processes.
    if isinstance(value, set | frozenset) and len(value) > 1 and not {int, float} >= set(map(type, value)):
        return _Object("set", sorted(map(ascii, stable)))
    if is_plain or not any(type(member) is _Object for member in stable):
        return value
    return _Object(kind.__qualname__, stable)


def _members(value: Any) -> list[Any] | None:
    """What a container's `repr` shows. None for any other value."""
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, defaultdict):
        return [value.default_factory, *value, *value.values()]
    if isinstance(value, dict | types.MappingProxyType):
        return [*value, *value.values()]
    if isinstance(value, types.SimpleNamespace):
        return [*vars(value), *vars(value).values()]
    if dataclasses.is_dataclass(value) and type(value).__repr__ is not object.__repr__:
        fields = dataclasses.fields(value)
        if not isinstance(value, type) and all(field.repr for field in fields):
            return [getattr(value, field.name) for field in fields]
    return None


def _object_by_value(value: Any, parents: tuple[int, ...]) -> Any:
    kind, numpy = type(value), sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic):
        return value
    if numpy and kind in (numpy.ndarray, numpy.memmap):
        items = _by_value(value.tolist(), parents) if value.dtype.hasobject else digest(value.tobytes())
        return _Object("ndarray", (str(value.dtype), value.shape, items))
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names and " at 0x" not in repr(value):
        return value
    if isinstance(value, type | types.FunctionType):
        return _Object("name", value.__qualname__)
    try:
        # The parts that pickle would store. A pickle's own bytes differ with which objects are shared.
        parts = value.__reduce_ex__(4)
    except TypeError:  # A lock or an open file has no value.
        return _Object(kind.__qualname__, None)
    if isinstance(parts, str):  # The name of a singleton.
        return _Object(kind.__qualname__, parts)
    state = [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]
    return _Object(kind.__qualname__, _by_value(state, parents))
