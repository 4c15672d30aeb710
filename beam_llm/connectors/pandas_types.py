"""pandas' periods and intervals, which Arrow stores as counts since 1970 and as pairs of ends."""

import json
from typing import Any

import pyarrow as pa


def pandas_as_text(table: Any) -> Any:
    """The Arrow table or batch with those columns as pandas prints them, such as `2024-03` and `(0, 5]`."""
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
