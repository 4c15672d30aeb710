"""pandas' types, to and from Arrow."""

import json
from typing import Any

import pyarrow as pa

from beam_llm.core.arrow import maps_as_objects, to_list


def to_pandas(table: pa.Table) -> Any:
    """Unlike `Table.to_pandas`, it turns no integer into a float because of a null, at any depth."""
    import pandas

    def series(column: pa.ChunkedArray) -> Any:
        type_ = column.type
        if pa.types.is_integer(type_) or pa.types.is_boolean(type_):
            dtype = str(type_).replace("uint", "UInt").replace("int", "Int").replace("bool", "boolean")
            return column.to_pandas(types_mapper={type_: pandas.api.types.pandas_dtype(dtype)}.get)
        is_vector = pa.types.is_list(type_) and pa.types.is_floating(type_.value_type)
        if isinstance(type_, pa.JsonType) or (pa.types.is_nested(type_) and not is_vector):
            return pandas.Series([maps_as_objects(value, type_) for value in to_list(column)], dtype=object)
        return column.to_pandas()

    return pandas.DataFrame(dict(zip(table.column_names, map(series, table.columns), strict=True)))


def pandas_as_text(table: Any) -> Any:
    """The Arrow table or batch with periods and intervals as pandas prints them: `2024-03`, `(0, 5]`."""
    for index, field in enumerate(table.schema):
        name, options = _extension(field)
        if print_value := _PRINTERS.get(name):
            given, stored = json.loads(options), table.column(index).to_pylist()
            texts = [None if value is None else print_value(value, given) for value in stored]
            table = table.set_column(index, field.name, pa.array(texts, pa.string()))
    return table


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """Its name and options. They are in the field's metadata until pandas has registered the type."""
    type_ = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if isinstance(type_, pa.ExtensionType):
        return type_.extension_name, type_.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def _period(ordinal: int, options: dict[str, str]) -> str:
    import pandas

    return str(pandas.Period(ordinal=ordinal, freq=options["freq"]))


def _interval(ends: dict[str, Any], options: dict[str, str]) -> str:
    marks = {"left": "[)", "right": "(]", "both": "[]", "neither": "()"}[options["closed"]]
    return f"{marks[0]}{ends['left']}, {ends['right']}{marks[1]}"


_PRINTERS: dict[str, Any] = {"pandas.period": _period, "pandas.interval": _interval}
