"""Tells from a JSON file's beginning where its rows are. Its name cannot: `.json` may be any layout."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from beam_llm.connectors.files.json_syntax import COMMENT, JsonLines, JsonValues, value_end
from beam_llm.connectors.files.records import count_wanted
from beam_llm.core.errors import ConfigurationError

_PREAMBLE = re.compile(rf"\ufeff*+(?:\s++|{COMMENT.pattern})*+", COMMENT.flags)
_ONE_ROW_NOTE = (
    "a file that is one JSON object was read as one row. If it is a table's columns, write an object for "
    'each row, as pandas does with orient="records"'
)


def sniff_json(path: str, head: str, wanted: Sequence[str]) -> JsonLines:
    text = _PREAMBLE.sub("", head, count=1)
    start = len(head) - len(text)
    first, _, rest = text.partition("\n")
    if text.startswith("[") and not (first.rstrip().endswith("]") and not _PREAMBLE.fullmatch(rest)):
        return JsonValues(wanted, path, start + 1)
    if not text.startswith("{"):
        return JsonLines(wanted)
    notes: tuple[str, ...] = ()
    if whole := _sole_object(text):
        if (key := _find_wrapper(whole, wanted)) is not None:
            spellings = "|".join(re.escape(json.dumps(key, ensure_ascii=each)) for each in (False, True))
            if array := re.search(rf"(?:{spellings})\s*:\s*\[(?=\s*\{{)", text):
                return JsonValues(wanted, path, start + array.end(), key)
        if _is_data_frame(whole, wanted):
            raise ConfigurationError(
                f"{path} is one object that holds a whole table. Give an object for each row, as pandas "
                'writes with orient="records". If it is meant as one row, put it in an array: [...].'
            )
        notes = (_ONE_ROW_NOTE,) if _may_be_columns(whole) else ()
    if not first.rstrip(", \t\r").endswith("}") and re.match(r'\s*"|\s*[ \t]\{', rest):
        return JsonValues(wanted, path, start, notes=notes)
    return JsonLines(wanted, notes=notes)


def _sole_object(text: str) -> dict[str, Any] | None:
    """As much of the object as `text` has, unless other values follow it."""
    end = value_end(text, 0, final=False) or len(text)
    if not _PREAMBLE.fullmatch(text, end):
        return None
    try:
        return from_json(text[:end].encode(errors="replace"), allow_partial=True)
    except ValueError:
        return None


def _find_wrapper(whole: dict[str, Any], wanted: Sequence[str]) -> str | None:
    """The key of an array whose objects have more of the wanted columns than the object around it."""
    key, hits = None, count_wanted(list(whole), wanted)
    for name, rows in _arrays(whole):
        names = {column for row in rows if isinstance(row, dict) for column in row}
        if (found := count_wanted(list(names), wanted)) > hits:
            key, hits = name, found
    return key


def _arrays(whole: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """The arrays in nested objects, the outermost first."""
    objects = [whole]
    for each in objects:  # Grows, to take in what is nested.
        objects += (value for value in each.values() if isinstance(value, dict))
        yield from ((key, value) for key, value in each.items() if isinstance(value, list))


def _is_data_frame(whole: dict[str, Any], wanted: Sequence[str]) -> bool:
    """Whether it is a table as pandas writes one with the orient "columns", "index" or "split"."""
    values = list(whole.values())
    if not all(isinstance(value, dict) for value in values):
        columns = whole.get("columns")
        names = list(map(str, columns)) if isinstance(columns, list) else []
        return count_wanted(names, wanted) > count_wanted(list(whole), wanted)
    by_index = count_wanted(list(values[0]), wanted) > count_wanted(list(whole), wanted)
    return by_index or (bool(values[0]) and all(key.isdigit() for value in values for key in value))


def _may_be_columns(whole: dict[str, Any]) -> bool:
    """Whether its values are all arrays, or objects, of one length and with nothing nested."""
    columns = [list(value.values()) if isinstance(value, dict) else value for value in whole.values()]
    return all(
        isinstance(cells, list)
        and len(cells) == len(columns[0]) > 1
        and not any(isinstance(cell, dict | list) for cell in cells)
        for cells in columns
    )
