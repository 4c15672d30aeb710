"""Cuts a stream of text into the records that become rows, and knows the line of each."""

import abc
import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_ROW_BYTES = 64 << 20
MAX_COLUMNS = 10_000
EXCERPT_BYTES = 500
FENCE = "```[a-z]*"
"""A line that comes along when a table is copied from Markdown."""


class Record(NamedTuple):
    offset: int
    line: int
    data: bytes
    too_long: bool = False
    """If so, `data` is only the beginning."""


class Syntax(abc.ABC):
    """How one file spells its rows. `find` keeps no state, so a scan can start at any record."""

    start: int
    """The offset after the byte-order mark, the title and the header."""

    @abc.abstractmethod
    def find(self, data: bytes, at: int, final: bool) -> tuple[int, int] | None:
        """The next record's span, or an empty span after some filler. None if `data` ends too soon."""

    @abc.abstractmethod
    def parse(self, text: str) -> dict[str, Any]:
        """A record's values by name. Raises `ValueError` with the rest of a sentence about the row."""

    def resumes_at_line_end(self) -> bool:
        """Whether the next line is a safe place to go on after a record that has no end."""
        return True


class UnterminatedRecordError(Exception):
    """There is no telling where the rows after `line` begin."""

    def __init__(self, line: int) -> None:
        super().__init__(line)
        self.line = line


@dataclass
class Lines(Syntax):
    """Each line that is not blank is the value of one column."""

    start: int
    column: str = ""

    def find(self, data: bytes, at: int, final: bool) -> tuple[int, int] | None:
        end = data.find(b"\n", at) + 1 or (len(data) if final else 0)
        if not end:
            return None
        # 0x1A is the end-of-file mark that DOS tools still append.
        return (at, end) if data[at:end].strip(b" \t\r\n\f\x1a") else (end, end)

    def parse(self, text: str) -> dict[str, Any]:
        return {self.column: text.removeprefix("\ufeff").rstrip("\r\n")}


def after_mark(head: bytes) -> int:
    """Where the text starts."""
    at = 0
    while head.startswith(codecs.BOM_UTF8, at):
        at += len(codecs.BOM_UTF8)
    return at


def scan(blocks: Iterator[bytes], syntax: Syntax, *, skip: int = 0, line: int = 1) -> Iterator[Record]:
    """The records in `blocks`, after `skip` bytes of the first. Holds about one record at a time."""
    data, at, base, final = next(blocks, b""), skip, 0, False
    line += data.count(b"\n", 0, at)
    while not (final and at == len(data)):
        if span := syntax.find(data, at, final):
            start, end = span
            line += data.count(b"\n", at, start)
            if end - start > MAX_ROW_BYTES:
                yield Record(base + start, line, data[start : start + EXCERPT_BYTES], too_long=True)
            elif end > start:
                yield Record(base + start, line, data[start:end])
            line += data.count(b"\n", start, end)
            at = end
        elif not final and len(data) - at <= MAX_ROW_BYTES:
            # Doubling keeps the repeated searches through one long record linear.
            more = _take(blocks, min(len(data) - at, MAX_ROW_BYTES + at - len(data)))
            data, at, base, final = b"".join([data[at:], *more]), 0, base + at, not more
        elif syntax.resumes_at_line_end():
            yield Record(base + at, line, data[at : at + EXCERPT_BYTES].partition(b"\n")[0], too_long=True)
            while data and not (at := data.find(b"\n", at) + 1):
                data, base = b"".join(_take(blocks, 0)), base + len(data)
            line += 1
        else:
            raise UnterminatedRecordError(line)


def _take(blocks: Iterator[bytes], size: int) -> list[bytes]:
    """Blocks of more than `size` bytes together, or all that remain."""
    taken = []
    for block in blocks:
        taken.append(block)
        size -= len(block)
        if size < 0:
            break
    return taken


def fold(name: str) -> str:
    """A name without what people vary in typing it: case and spacing."""
    return " ".join(name.replace("\ufeff", "").replace("\u200b", "").split()).casefold()


def respell(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """`names`, each in the wanted spelling that it alone comes close to."""
    renamed = list(names)
    folded = [fold(name) for name in names]
    for name in wanted:
        if name not in renamed and folded.count(fold(name)) == 1:
            index = folded.index(fold(name))
            if renamed[index] not in wanted:
                renamed[index] = name
    return renamed
