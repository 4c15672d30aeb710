"""Rows as JSON objects: one on each line, in an array, or indented one after another."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO

from beam_llm.connectors.files import decoding, records
from beam_llm.connectors.files.records import FENCE, Record, Syntax, respell
from beam_llm.core.arrow import load_json
from beam_llm.core.errors import ConfigurationError

MAX_DEPTH = 100
COMMENT = re.compile(rf"(?://|# |{FENCE}\s*$)[^\n]*+\n?", re.MULTILINE | re.ASCII)

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_FILLER = re.compile(r"[\s,\x1a]++|\]", re.ASCII)
_SCALAR = re.compile(rf'(?:{_STRING}|[^,\]\n"])++')
_NEXT_BRACKET = re.compile(rf'(?:{_STRING}|[^"\[\]{{}}]++)*+[\[\]{{}}]')
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"


@dataclass
class JsonLines(Syntax):
    wanted: Sequence[str]
    notes: Sequence[str] = field(default=(), kw_only=True)

    def skip_reason(self, text: str) -> str | None:
        if text.startswith("{"):
            return None
        return "comment" if COMMENT.match(text) else super().skip_reason(text)

    def parse(self, text: str) -> dict[str, Any]:
        # Lines cut from an array keep their commas, and joined files their byte-order marks.
        values = parse_json(text.lstrip("\ufeff").rstrip(", \t\r\n"))
        if not isinstance(values, dict):
            raise ValueError('is not a JSON object such as {"prompt": "..."}')
        if not all(map(str.isascii, values)):
            # Arrow cannot name a column with a lone surrogate.
            values = {key.encode(errors="backslashreplace").decode(): value for key, value in values.items()}
        if not all(map(values.__contains__, self.wanted)):
            values = dict(zip(respell(list(values), self.wanted), values.values(), strict=True))
        return values


@dataclass
class JsonValues(JsonLines):
    """Values that may span lines, found by their brackets so that a large array is never held whole.

    A streaming parser could not go on after a malformed value.
    """

    path: str
    start: int
    """Where the first value may start, in characters."""
    wrapper: str | None = None
    """The key of the array, if that is inside an object."""
    is_line_based = False

    def records(self, stream: TextIO, line: int, first: int) -> Iterator[Record]:
        data, at, final = stream.read(decoding.HEAD_SIZE), self.start, False
        line += data.count("\n", 0, at)
        while not (final and at == len(data)):
            if self.wrapper is not None and data.startswith("]", at):
                self._check_rest(data[at:] + stream.read(records.MAX_ROW_BYTES))
                return
            filler = _FILLER.match(data, at)
            if end := filler.end() if filler else value_end(data, at, final):
                if not filler:
                    yield line, data[at:end]
                line, at = line + data.count("\n", at, end), end
            elif final or len(data) - at > records.MAX_ROW_BYTES:
                raise ConfigurationError(
                    f"{self.path}, line {line}: the JSON value that starts here does not end, or not "
                    f"within {records.MAX_ROW_BYTES >> 20} MiB, so the rows after it cannot be told apart. "
                    "Fix its quotes and brackets, or use JSON Lines, where a bad line harms no other."
                )
            else:
                # Doubling keeps the repeated searches through one long record linear.
                more = stream.read(max(decoding.HEAD_SIZE, len(data) - at))
                data, at, final = data[at:] + more, 0, not more

    def _check_rest(self, rest: str) -> None:
        """What follows the array, such as paging details, is not read. So it must have no rows."""
        keys = (re.escape(json.dumps(name, ensure_ascii=False)) + r"\s*:" for name in self.wanted)
        has_rows = re.search(r"\[\s*+\{", rest) and all(re.search(key, rest, re.IGNORECASE) for key in keys)
        if has_rows or len(rest) > records.MAX_ROW_BYTES:
            raise ConfigurationError(
                f'{self.path} has rows under "{self.wrapper}", and more after them. '
                "Save those that you want as one array, or as JSON Lines."
            )


def value_end(data: str, at: int, final: bool) -> int | None:
    """The end of the value or comment that starts `at`. None if `data` ends too soon."""
    if comment := COMMENT.match(data, at):
        return comment.end() if final or comment.end() < len(data) else None
    if not data.startswith(("{", "["), at):
        scalar = _SCALAR.match(data, at)
        is_whole = scalar and (final or data[scalar.end() : scalar.end() + 1] not in ("", '"'))
        return scalar.end() if scalar and is_whole else None
    depth, end = 0, at
    while bracket := _NEXT_BRACKET.match(data, end):
        end = bracket.end()
        depth += 1 if data[end - 1] in "[{" else -1
        if not depth:
            # An object closed by the array's bracket has swallowed the rows after it.
            return end if data[at] + data[end - 1] in ("{}", "[]") else None
    return None


def parse_json(text: str) -> Any:
    """Any JSON value within the limit on nesting."""
    try:
        value = load_json(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
        ) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError:
        raise ValueError("has an integer of too many digits") from None
    if text.count("{") + text.count("[") > MAX_DEPTH and _too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True
