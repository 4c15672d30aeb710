"""Cuts text into the records that become rows, and knows the line of each."""

import abc
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

MAX_ROW_BYTES = 64 << 20
MAX_COLUMNS = 10_000
FENCE = r"```[a-z]*"
"""A line that comes along when a table is copied from Markdown."""

Record = tuple[int, str]
"""The line on which it starts, and its text. Of a line that is too long, only the beginning."""

# 0x1A is the end-of-file mark that DOS tools still append.
_BLANK = re.compile(r"[ \t\r\n\f\x1a]*+")


class Syntax(abc.ABC):
    """How one file spells its rows. It keeps no state, so reading can start at any record."""

    first_line = 1
    """The line after the title and the header."""
    is_line_based = True
    """Whether every record starts a line, which a file needs if it is to be split."""
    notes: Sequence[str] = ()
    """What the report should say of this reading."""

    def skipped_above(self) -> Counter[str]:
        """What is above `first_line` besides the header."""
        return Counter()

    def records(self, stream: TextIO, line: int, first: int) -> Iterator[Record]:
        """The records from line `first` on, in a stream that starts on `line`."""
        return self.join(itertools.islice(read_lines(stream, line), first - line, None))

    def join(self, lines: Iterator[Record]) -> Iterator[Record]:
        """Joins the lines that make one record."""
        return lines

    def skip_reason(self, text: str) -> str | None:
        """Why a record is not a row, as the report calls it."""
        return "empty" if _BLANK.fullmatch(text) else None

    @abc.abstractmethod
    def parse(self, text: str) -> dict[str, Any]:
        """A record's values by name. Raises `ValueError` with the rest of a sentence about the row."""


@dataclass
class Lines(Syntax):
    """Each line that is not blank is the value of one column."""

    column: str

    def parse(self, text: str) -> dict[str, Any]:
        return {self.column: text.removeprefix("\ufeff").rstrip("\r\n")}


def read_lines(stream: TextIO, line: int) -> Iterator[Record]:
    """The stream's lines, numbered from `line`. Holds no more than a row's limit of any."""
    limit = MAX_ROW_BYTES + 1
    while text := stream.readline(limit):
        rest = text
        while len(rest) == limit and rest[-1] != "\n":
            rest = stream.readline(limit)
        yield line, text.lstrip("\ufeff") if line == 1 else text
        line += 1


def too_long() -> ValueError:
    return ValueError(f"does not end within {MAX_ROW_BYTES >> 20} MiB, the limit for a row")


def fold(name: str) -> str:
    """A name without what people vary in typing it: case and spacing."""
    return " ".join(name.replace("\ufeff", "").replace("\u200b", "").split()).casefold()


def count_wanted(names: Sequence[str], wanted: Sequence[str]) -> int:
    return len(set(map(fold, wanted)).intersection(map(fold, names)))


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
