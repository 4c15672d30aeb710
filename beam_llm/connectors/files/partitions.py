"""Hive partition columns: a folder such as `lang=en` gives a value to all the rows under it."""

import os
import re
from collections.abc import Collection, Sequence
from urllib.parse import unquote_to_bytes

import pyarrow as pa

from beam_llm.core import storage
from beam_llm.core.block import Block

_FOLDER = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# With the first letter of a text that readers would take for null.
_ESCAPED = re.compile(rf"""[\x00-\x1f\x7f"#%'*/:=?\\{{\[\]^]|^(?=(?i:null)$|{_NULL}$).""")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_fields(
    pattern: str, files: Sequence[storage.File], wanted: Collection[str], *, only_wanted: bool = False
) -> list[pa.Field]:
    """A column for each key in the folders that `pattern` leaves open, or that the job names.

    It holds integers only if all its values are written as such, so `007` stays `007`.
    """
    fixed = folder_keys(storage.WILDCARD.split(f"{pattern}/")[0]).keys()
    texts: dict[str, set[str | None]] = {}
    for file in files:
        for name, text in folder_keys(file.path).items():
            if name in wanted or not (only_wanted or name in fixed):
                texts.setdefault(name, set()).add(text)
    return [pa.field(name, _type_of(each - {None})) for name, each in texts.items()]


def without_stored(fields: Sequence[pa.Field], stored: pa.Schema) -> list[pa.Field]:
    """A column in the files wins over a folder of its name. Tables ignore case, so this does too."""
    taken = {name.casefold() for name in stored.names}
    return [field for field in fields if field.name.casefold() not in taken]


def add_partitions(block: Block, path: str, fields: Sequence[pa.Field]) -> Block:
    if not fields:
        return block
    keys = folder_keys(path)
    values = [pa.scalar(keys.get(field.name), pa.string()).cast(field.type) for field in fields]
    return block.append_columns(fields, [pa.repeat(value, len(block)) for value in values])


def folder_name(column: str, text: str | None) -> str:
    """Escapes only ASCII, as Hive does, since Spark decodes each `%XX` as a character of its own."""
    return f"{column}={_NULL if text is None else _ESCAPED.sub(lambda found: f'%{ord(found[0]):02X}', text)}"


def folder_keys(path: str) -> dict[str, str | None]:
    return {_unquote(name): None if text == _NULL else _unquote(text) for name, text in _FOLDER.findall(path)}


def _unquote(text: str) -> str:
    return unquote_to_bytes(os.fsencode(text)).decode(errors="replace")


def _type_of(texts: Collection[str | None]) -> pa.DataType:
    return pa.int64() if texts and all(_INTEGER.fullmatch(str(text)) for text in texts) else pa.string()
