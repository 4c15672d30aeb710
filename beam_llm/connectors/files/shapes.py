"""Infers Arrow types from JSON values, without ever changing a value.

A shape is what the values seen so far have in common: None (only nulls), a `Leaf`, a list of the one
shape of its members, or a dict of the shape of each key.
"""

import enum
import itertools
from typing import Any

import pyarrow as pa

# Past these, keys are data rather than fields, and no warehouse would take the struct.
_MAX_FIELDS = 200
_MAX_DEPTH = 12


class Leaf(enum.Enum):
    TEXT = "string"
    BOOL = "bool"
    INT = "int32"
    """Small enough for a float to hold exactly."""
    LONG = "int64"
    FLOAT = "float64"
    ANY = "json"


Shape = Leaf | list[Any] | dict[str, Any] | None

# Looking up a member of an enum is slow, and `covers` sees every value of a table.
_ANY, _TEXT = Leaf.ANY, Leaf.TEXT
_LEAVES = {str: Leaf.TEXT, bool: Leaf.BOOL, float: Leaf.FLOAT}
_WIDER = {frozenset({Leaf.INT, wider}): wider for wider in (Leaf.LONG, Leaf.FLOAT)}


def widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The narrowest shape that covers `shape`, which it may change, and `value`."""
    if value is None or shape is Leaf.ANY:
        return shape
    if not isinstance(value, list | dict):
        leaf = _leaf(value)
        if shape is None or shape is leaf:
            return leaf
        return _WIDER.get(frozenset({shape, leaf}), Leaf.ANY) if isinstance(shape, Leaf) else Leaf.ANY
    if depth >= _MAX_DEPTH:
        return Leaf.ANY
    if isinstance(value, list) and (shape is None or isinstance(shape, list)):
        member = shape[0] if shape else None
        for item in value:
            member = widen(member, item, depth + 1)
        return [member]
    if isinstance(value, dict) and (shape is None or isinstance(shape, dict)):
        fields = shape or {}
        for key, item in value.items():
            fields[key] = widen(fields.get(key), item, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else Leaf.ANY
    return Leaf.ANY


def resolve_nulls(shape: Shape, unseen: Leaf) -> Shape:
    """The shape as a column can have it, with `unseen` wherever there were only nulls."""
    if isinstance(shape, list):
        return [resolve_nulls(shape[0], unseen)]
    if isinstance(shape, dict):
        if not shape or not all(key and key.isprintable() for key in shape):
            return Leaf.ANY
        return {key: resolve_nulls(field, unseen) for key, field in shape.items()}
    return Leaf.LONG if shape is Leaf.INT else shape or unseen


def arrow_type(shape: Shape) -> pa.DataType:
    """The type of a resolved shape."""
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct({key: arrow_type(field) for key, field in shape.items()})
    return pa.json_() if shape is None or shape is Leaf.ANY else pa.type_for_alias(shape.value)


def covers(shape: Shape, value: Any) -> bool:
    """Whether a resolved shape holds all of `value`."""
    if value is None or shape is _ANY or (shape is _TEXT and type(value) is str):
        return True
    if isinstance(value, list):
        return isinstance(shape, list) and all(map(covers, itertools.repeat(shape[0]), value))
    if isinstance(value, dict):
        return (
            isinstance(shape, dict)
            and value.keys() <= shape.keys()
            and all(map(covers, map(shape.get, value), value.values()))
        )
    leaf = _leaf(value)
    return leaf is shape or (leaf is Leaf.INT and shape in (Leaf.LONG, Leaf.FLOAT))


def _leaf(value: Any) -> Leaf:
    if leaf := _LEAVES.get(type(value)):
        return leaf
    if abs(value) <= 2**53:
        return Leaf.INT
    return Leaf.LONG if -(2**63) <= value < 2**63 else Leaf.ANY
