"""Rows as delimited cells.

The `csv` module splits a record into cells. Which lines make a record is decided here, because after one
stray quote that module swallows the rows that follow. Here such a quote spoils only its own line.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from beam_llm.connectors.files import records
from beam_llm.connectors.files.records import FENCE, Record, Syntax

# Surrogates, which no valid text has.
NO_DELIMITER = "\ud800"
_CARRIAGE_RETURN = "\ud801"
_BACKSLASH_ESCAPE = re.compile(r'\\(["\\])')

csv.field_size_limit(max(csv.field_size_limit(), records.MAX_ROW_BYTES))


class Csv(Syntax):
    def __init__(self, delimiter: str, *, bare_quotes: bool = False, backslashes: bool = False) -> None:
        r"""With `bare_quotes`, a cell like `"a" b` is plain text. With `backslashes`, `\"` is a quote."""
        self.delimiter, self.bare_quotes, self.backslashes = delimiter, bare_quotes, backslashes
        self.names: Sequence[str] = ()
        """A column's name, or "" where the file has neither a name nor values."""
        self.header = ""
        self.above: Counter[str] = Counter()
        self.padded = False
        """Whether a space follows every delimiter."""
        self.may_be_unquoted = False
        """Whether nothing shows that the file's writer quotes cells, as many writers of TSV do not."""
        mark = re.escape(delimiter)
        space = "" if delimiter == " " else " *+"
        inside = r'(?:[^"\\]++|\\.|"")*+' if backslashes else r'(?:[^"]++|"")*+'
        closed = rf'"{space}(?=[{mark}\r\n]|\Z)'
        left_open = rf'{space}"{inside}\Z'
        plain = rf"(?!{left_open})[^{mark}\n]*+" if bare_quotes else rf'(?!{space}")[^{mark}\n]*+'
        self._opens = re.compile(rf'(?:(?>{space}"{inside}{closed}|{plain}){mark})*+{left_open}', re.DOTALL)
        self._goes_on = re.compile(rf"{inside}(?:\Z|(?P<closed>{closed}))", re.DOTALL)
        self._loose_cell = re.compile(
            rf'(?<![^{mark}])(?:{space}"({inside}){closed}|({space}"[^{mark}\n]*+)|(?<={mark}) )', re.DOTALL
        )
        self._space_before = re.compile(rf'{mark} {space}"')
        self._space_after = re.compile(rf'" {space}(?![^{mark}])')
        self._blank = re.compile(rf'(?:[\s\x1a{mark}]|""(?!"))*+|(?P<fence>{FENCE}\s*)', re.ASCII)

    def skipped_above(self) -> Counter[str]:
        return self.above.copy()

    def join(self, lines: Iterator[Record]) -> Iterator[Record]:
        ahead: list[Record] = []
        while record := ahead.pop() if ahead else next(lines, None):
            line, text = record
            if '"' in text and self._opens.match(text, self._first_quoted(text)):
                rest = self.continuation(len(text), lines, ahead)
                parts = [text, *(part for _, part in rest)]
                if self.may_be_unquoted and self.look_like_rows(parts):
                    ahead += reversed(rest)
                else:
                    record = line, "".join(parts)
            yield record

    def continuation(self, size: int, lines: Iterator[Record], ahead: list[Record]) -> list[Record]:
        """The rest of a record that has a quoted cell open. None of a cell that never closes properly.

        `ahead` is a stack of lines that come before `lines`. Those that it reads in vain go back there.
        """
        taken: list[Record] = []
        kept = 0
        while size <= records.MAX_ROW_BYTES and (record := ahead.pop() if ahead else next(lines, None)):
            taken.append(record)
            size += len(record[1])
            if '"' not in record[1]:
                continue
            if not (found := self._goes_on.match(record[1])):
                break
            if found["closed"]:
                kept = len(taken)
                if not self._opens.match(record[1], found.end()):
                    break
        ahead += reversed(taken[kept:])
        return taken[:kept]

    def look_like_rows(self, lines: Sequence[str]) -> bool:
        """Whether each line is a whole row by itself, so that two stray quotes have joined them."""
        rows = [line.split(self.delimiter) for line in lines if line.strip()]
        return (
            all(len(cells) == len(self.names) and cells[0].strip() for cells in rows)
            and len({cells[0].strip('"').isdigit() for cells in rows}) == 1
        )

    def skip_reason(self, text: str) -> str | None:
        if blank := self._blank.fullmatch(text):
            # In a table of one column, `""` is how an empty value is told from an empty line.
            is_value = len(self.names) == 1 and '"' in text
            return None if is_value else "comment" if blank["fence"] else "empty"
        # Joined files repeat their header.
        is_header = len(self.names) > 1 and text.removeprefix("\ufeff").strip() == self.header
        return "repeated_header" if is_header else None

    def cells(self, text: str) -> list[str]:
        if text.endswith("\r\n") and text.count("\n") == text.count("\r\n"):
            # What turned the line ends into CRLF did so inside the cells too.
            text = text.replace("\r\n", "\n")
        text = text.removesuffix("\n").rstrip("\r")
        if '"' not in text and not self.padded:
            return text.split(self.delimiter)
        # The cells before the first quote are split many times faster without the module.
        start = 0 if self.padded else self._first_quoted(text)
        plain, rest = text[:start].split(self.delimiter)[:-1], text[start:]
        try:
            standard = self._loose_cell.sub(self._standardize, rest) if self._may_be_loose(rest) else rest
            # To the module, a carriage return outside quotes would end the record.
            [cells] = csv.reader(
                [standard.replace("\r", _CARRIAGE_RETURN)], delimiter=self.delimiter, strict=True
            )
        except csv.Error:
            fault = 'not written as ""'
            if '\\"' in text and not self.backslashes:
                fault += " but with a backslash"
            raise ValueError(f"has a quoted cell that is not closed, or a quote in it {fault}") from None
        return plain + ([cell.replace(_CARRIAGE_RETURN, "\r") for cell in cells] if "\r" in rest else cells)

    def _first_quoted(self, text: str) -> int:
        """The start of the first cell that has a quote."""
        return text.rfind(self.delimiter, 0, text.find('"')) + 1

    def _may_be_loose(self, text: str) -> bool:
        if self.padded or self.bare_quotes or self.backslashes or text.startswith(" "):
            return True
        return bool(self._space_before.search(text) or self._space_after.search(text))

    def _standardize(self, cell: re.Match[str]) -> str:
        """A cell's start as RFC 4180 has it: no spaces around quotes, and any other quote doubled."""
        inside, bare = cell.groups()
        if inside is not None:
            if self.backslashes:
                inside = _BACKSLASH_ESCAPE.sub(lambda escape: escape[1].replace('"', '""'), inside)
            return f'"{inside}"'
        if bare is None:
            return "" if self.padded else cell[0]
        if not self.bare_quotes:
            raise csv.Error
        return '"' + bare.replace('"', '""') + '"'

    def parse(self, text: str) -> dict[str, Any]:
        cells = self.cells(text)
        values = dict(zip(self.names, cells, strict=False))
        if len(cells) != len(self.names) or "" in values:
            values.pop("", None)
            unnamed = (cell for i, cell in enumerate(cells) if i >= len(self.names) or not self.names[i])
            if any(self.names[len(cells) :]) or any(map(str.strip, unnamed)):
                raise ValueError(f"has {len(cells)} cells, and the header {sum(map(bool, self.names))}")
        return values
