"""Undoes how a table stores values: maps as pairs, structs padded with nulls, and NaN for null."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from beam_llm.core.arrow import is_list, to_list
from beam_llm.core.block import Block

# In a request, these hold the user's own data, in which null is a value.
_DATA_KEYS = frozenset({"default", "const", "enum", "examples", "arguments", "chat_template_kwargs"})
# In a JSON Schema, the keys under these are names and not keywords.
_NAME_KEYS = frozenset({"properties", "patternProperties", "$defs", "definitions"})


class MapPairs(list[tuple[Any, Any]]):
    """An Arrow map. It and `Struct` hash as the plain values do, so that no fingerprint changes."""


class Struct(dict[str, Any]):
    """An Arrow struct, which has every field that any row has."""

    has_null_default = False
    """Whether it is a JSON Schema whose `default` really is null. Any other null counts as padding."""


def mark_types(rows: Block, struct_columns: Collection[str]) -> Block:
    """The rows with `MapPairs` and `Struct` values in the columns that hold a map, and in those named."""
    marked = {
        name: [_mark(value, array.type) for value in to_list(array)]
        for name, array in rows.arrays.items()
        if array.type.num_fields
        and array.null_count < len(array)
        and (name in struct_columns or "map<" in str(array.type))
    }
    if not marked:
        return rows
    cells = zip(zip(*marked.values(), strict=True), rows.objects, strict=True)
    return replace(
        rows,
        arrays={
            name: pa.nulls(len(rows)) if name in marked else array for name, array in rows.arrays.items()
        },
        objects=[dict(zip(marked, values, strict=True)) | (own or {}) for values, own in cells],
    )


def _mark(value: Any, type_: pa.DataType) -> Any:
    if value is None or not type_.num_fields:
        return value
    if pa.types.is_map(type_):
        return MapPairs((key, _mark(item, type_.item_type)) for key, item in value)
    if pa.types.is_struct(type_):
        struct = Struct((field.name, _mark(value[field.name], field.type)) for field in type_)
        if "default" in struct and pa.types.is_null(type_.field("default").type):  # No row has another.
            struct.has_null_default = _allows_null(struct)
        return struct
    return [_mark(item, type_.value_type) for item in value] if is_list(type_) else value


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    others = schema.get("anyOf")
    return "null" in str(schema.get("type")) or (isinstance(others, list) and any(map(_allows_null, others)))


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def without_padding(value: Any, is_data: bool = False, has_names: bool = False) -> Any:
    """A part of a request, with objects for maps and with only the nulls that mean something.

    JSON that was exported from a table is padded too. So even there a null stays only as a schema's
    `default` or `const`, or inside the user's own data.
    """
    if type(value) is str:
        return value
    if isinstance(value, MapPairs):
        value = dict(value)
    if isinstance(value, list):
        return [without_padding(item, is_data) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, item in value.items():
        keyword = None if has_names else key
        if not is_null(item):
            kept[key] = without_padding(item, is_data or keyword in _DATA_KEYS, keyword in _NAME_KEYS)
        elif isinstance(value, Struct):
            if keyword == "default" and value.has_null_default:
                kept[key] = None
        elif is_data or keyword in ("default", "const"):
            kept[key] = None
    return kept


class TemplateMap(dict[Any, Any]):
    """A map in a template: an object, which is still a list of pairs to a loop or an index."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items())

    def __getitem__(self, key: Any) -> Any:
        is_position = type(key) is int and type(next(iter(self.keys()), None)) is not int
        return list(self)[key] if is_position or isinstance(key, slice) else super().__getitem__(key)


def for_template(value: Any) -> Any:
    """The value with None for NaN, and an object for each map that does not repeat a key."""
    if type(value) is str:
        return value
    if isinstance(value, MapPairs):
        pairs = [
            (key if isinstance(key, str | int | float) else str(key), for_template(v)) for key, v in value
        ]
        return found if len(found := TemplateMap(pairs)) == len(pairs) else pairs
    if type(value) is list:
        return list(map(for_template, value))
    if type(value) in (dict, Struct):
        return {key: for_template(item) for key, item in value.items()}
    return None if is_null(value) else value
