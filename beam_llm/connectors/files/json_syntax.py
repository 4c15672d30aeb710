"""Rows as JSON objects: one on each line, in an array, or indented one after another."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beam_llm.connectors.files.records import FENCE, Lines, Syntax, after_mark, respell
from beam_llm.core.arrow import load_json

MAX_DEPTH = 100

_STRING = rb'"(?:[^"\\\n]++|\\.)*+"'
_REMARK = re.compile(rf"(?://|# |{FENCE}\s*$)[^\n]*+\n?".encode(), re.MULTILINE)
_PREAMBLE = re.compile(rb"(?:\s++|%s)*+" % _REMARK.pattern, re.MULTILINE)
_FILLER = re.compile(rb"[\s,\]\x1a]++")
_SCALAR = re.compile(rb'(?:%s|[^,\]\n"])++' % _STRING)
_NEXT_BRACKET = re.compile(rb'(?:%s|[^"\[\]{}]++)*+[\[\]{}]' % _STRING)
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"


@dataclass
class JsonLines(Lines):
    wanted: Sequence[str] = ()

    def find(self, data: bytes, at: int, final: bool) -> tuple[int, int] | None:
        span = super().find(data, at, final)
        return (span[1], span[1]) if span and _REMARK.match(data, *span) else span

    def parse(self, text: str) -> dict[str, Any]:
        # Lines cut from an array keep their commas, and joined files their byte-order marks.
        return _parse_object(text.lstrip("\ufeff").rstrip(", \t\r\n"), self.wanted)


@dataclass
class JsonValues(Syntax):
    """Values that may span lines, found by their brackets so that a large array is never held whole."""

    start: int
    wanted: Sequence[str] = ()

    def find(self, data: bytes, at: int, final: bool) -> tuple[int, int] | None:
        if filler := _FILLER.match(data, at):
            return filler.end(), filler.end()
        if remark := _REMARK.match(data, at):
            return (remark.end(), remark.end()) if final or remark.end() < len(data) else None
        if not data.startswith((b"{", b"["), at):
            scalar = _SCALAR.match(data, at)
            whole = scalar and (final or data[scalar.end() : scalar.end() + 1] not in (b"", b'"'))
            return scalar.span() if scalar and whole else None
        depth, end = 0, at
        while bracket := _NEXT_BRACKET.match(data, end):
            end = bracket.end()
            depth += 1 if data[end - 1] in b"[{" else -1
            if not depth:
                # An object closed by the array's bracket has swallowed the rows after it.
                return (at, end) if data[at] + 2 == data[end - 1] else None
        return None

    def parse(self, text: str) -> dict[str, Any]:
        return _parse_object(text, self.wanted)

    def resumes_at_line_end(self) -> bool:
        return False


def sniff_json(head: bytes, wanted: Sequence[str]) -> Syntax:
    """The layout that the file has. Names cannot tell: `.json` and `.jsonl` are each used for both."""
    start = after_mark(head)
    text = _PREAMBLE.sub(b"", head[start:], count=1)
    first, _, rest = text.partition(b"\n")
    if text.startswith(b"[") and not (first.rstrip().endswith(b"]") and not _PREAMBLE.fullmatch(rest)):
        return JsonValues(len(head) - len(text) + 1, wanted)
    unfinished = text.startswith(b"{") and not first.rstrip(b", \t\r").endswith(b"}")
    if unfinished and re.match(rb'\s*"|\s*[ \t]\{', rest):
        return JsonValues(start, wanted)
    return JsonLines(start, wanted=wanted)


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


def _parse_object(text: str, wanted: Sequence[str]) -> dict[str, Any]:
    values = parse_json(text)
    if not isinstance(values, dict):
        raise ValueError('is not a JSON object such as {"prompt": "..."}')
    if not all(map(str.isascii, values)):
        # Arrow cannot name a column with a lone surrogate.
        values = {key.encode(errors="backslashreplace").decode(): value for key, value in values.items()}
    if not all(map(values.__contains__, wanted)):
        values = dict(zip(respell(list(values), wanted), values.values(), strict=True))
    return values


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True
