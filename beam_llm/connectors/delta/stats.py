"""A data file's statistics, by which readers skip it. A bound that might be wrong is left out."""

import datetime
import json
import math
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_PREFIX_CHARS = 32
_LAST_CHAR = "\U0010ffff"
_ORDERED_TYPES = (
    *(pa.types.is_integer, pa.types.is_floating, pa.types.is_string),
    *(pa.types.is_boolean, pa.types.is_date, pa.types.is_timestamp),
)


def file_stats(table: pa.Table) -> str:
    """The `stats` of an add action for a file that holds `table`."""
    stats = {"numRecords": table.num_rows, **_column_stats(table.column_names, table.columns)}
    return json.dumps(stats, default=lambda moment: moment.isoformat().replace("+00:00", "Z"))


def _column_stats(names: list[str], columns: list[pa.ChunkedArray]) -> dict[str, dict[str, Any]]:
    stats: dict[str, dict[str, Any]] = {"minValues": {}, "maxValues": {}, "nullCount": {}}
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_struct(column.type):
            own: dict[str, Any] = _column_stats([field.name for field in column.type], column.flatten())
        else:
            own = dict(zip(stats, (*_bounds(column), column.null_count), strict=True))
        for kind, value in own.items():
            if value not in (None, {}):
                stats[kind][name] = value
    return stats


def _bounds(column: pa.ChunkedArray) -> tuple[Any, Any]:
    if not any(is_kind(column.type) for is_kind in _ORDERED_TYPES):
        return None, None
    try:
        low, high = (bound.as_py() for bound in pc.min_max(column).values())
    except (OverflowError, ValueError):  # A merge copies other writers' rows, which may have the year 10000.
        return None, None
    # Delta sorts NaN above everything, whereas `min_max` passes over it.
    if isinstance(low, float) and (pc.any(pc.is_nan(column)).as_py() or not math.isfinite(high - low)):
        return None, None
    if isinstance(low, str):
        return low[:_PREFIX_CHARS], _text_at_or_above(high)
    # Readers add a millisecond to the upper bound, and would overflow on an "end of time" value.
    if isinstance(high, datetime.datetime) and high.year == datetime.MAXYEAR:
        return low, None
    return low, high


def _text_at_or_above(text: str) -> str | None:
    """Keeps whole prompts out of the log."""
    if len(text) <= _PREFIX_CHARS:
        return text
    return text[:_PREFIX_CHARS] + _LAST_CHAR if text[_PREFIX_CHARS] < _LAST_CHAR else None
