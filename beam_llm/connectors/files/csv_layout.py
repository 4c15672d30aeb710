"""Tells from a delimited file's beginning how it is written: its delimiter, quoting and header."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beam_llm.connectors.files.csv_syntax import NO_DELIMITER, Csv
from beam_llm.connectors.files.decoding import TextFile
from beam_llm.connectors.files.header import SAMPLE_ROWS, agreement, column_names, find_header
from beam_llm.connectors.files.records import Record, count_wanted
from beam_llm.core.errors import ConfigurationError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'\ufeff*"?sep=([\t -~])"?\r?\n', re.IGNORECASE)


@dataclass(frozen=True)
class _Reading:
    """One way to read the beginning of a file."""

    syntax: Csv
    record: Record
    header: list[str]
    body: list[list[str]]
    rank: tuple[int, bool, float]


def check_delimiter(delimiter: str) -> str:
    delimiter = "\t" if delimiter.lower() in (r"\t", "tab") else delimiter
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise ConfigurationError(
            f'csv_delimiter must be one ASCII character, such as ";" or "\\t", not {delimiter!r}.'
        )
    return delimiter


def sniff_csv(file: TextFile, head: str, format_: str, delimiter: str | None, wanted: Sequence[str]) -> Csv:
    """The syntax that gives the wanted columns or, failing that, the most regular table."""
    first = 1
    if hint := _EXCEL_HINT.match(head):
        first, delimiter = 2, delimiter or hint[1]
    usual = "\t" if format_ == "tsv" else ","
    marks = delimiter or usual + _DELIMITERS.replace(usual, "")
    dialects = [_dialect(file, head, mark) for mark in marks]
    readings = [reading for each in dialects if (reading := _read(file, head, each, first, wanted))]
    if not readings:
        if record := next(_rows(head, dialects[0], first), None):
            raise ConfigurationError(
                f"{file.path}, line {record[0]}: the header cannot be read. Check its quotes, and `encoding`."
            )
        dialects[0].first_line = first
        return dialects[0]
    best = max(readings, key=lambda reading: reading.rank)
    rivals = [reading.syntax.delimiter for reading in readings if reading.rank == best.rank]
    if len(best.header) > 1 and len(rivals) > 1 and (usual, format_) != (rivals[0], "tsv"):
        raise ConfigurationError(
            f"{file.path} splits as well at {rivals[0]!r} as at {rivals[1]!r}. Give csv_delimiter."
        )
    syntax, (line, header) = best.syntax, best.record
    above = itertools.takewhile(lambda record: record[0] < line, syntax.records(_stream(head), 1, 1))
    skipped = Counter(syntax.skip_reason(text) or "title" for _, text in above)
    if len(best.header) == 1 and not delimiter:
        # With one column, a comma can only be part of the text.
        syntax = Csv(NO_DELIMITER, bare_quotes=format_ == "tsv", backslashes=syntax.backslashes)
    syntax.first_line = line + header.removesuffix("\n").count("\n") + 1
    syntax.header, syntax.above = header.strip(), skipped
    syntax.names = column_names(best.header, best.body, wanted, f"{file.path}, line {line}")
    if len(best.header) > 1:
        syntax.padded = _is_padded(syntax, head)
        syntax.may_be_unquoted = syntax.bare_quotes and not _shows_quoting(syntax, head)
    return syntax


def _stream(head: str) -> io.StringIO:
    return io.StringIO(head, newline="\n")


def _rows(head: str, syntax: Csv, first: int) -> Iterator[Record]:
    return (record for record in syntax.records(_stream(head), 1, first) if not syntax.skip_reason(record[1]))


def _cells(file: TextFile, syntax: Csv, text: str) -> list[str]:
    try:
        return syntax.cells(file.check(text, set()))
    except ValueError:
        return []


def _dialect(file: TextFile, head: str, delimiter: str) -> Csv:
    """Spark writes a quote as `\\"`. That reading is taken if fewer records are malformed in it."""
    standard = Csv(delimiter, bare_quotes=delimiter == "\t")
    if '\\"' not in head or (delimiter != "," and delimiter not in head):
        return standard

    def malformed(backslashes: bool) -> int:
        strict = Csv(delimiter, backslashes=backslashes)
        escaped = (text for _, text in _rows(head, strict, 1) if '\\"' in text)
        return sum(not _cells(file, strict, text) for text in itertools.islice(escaped, SAMPLE_ROWS))

    if (count := malformed(False)) and malformed(True) < count:
        return Csv(delimiter, bare_quotes=standard.bare_quotes, backslashes=True)
    return standard


def _read(file: TextFile, head: str, syntax: Csv, first: int, wanted: Sequence[str]) -> _Reading | None:
    found = list(itertools.islice(_rows(head, syntax, first), SAMPLE_ROWS))
    rows = [_cells(file, syntax, text) for _, text in found]
    after_gap = [False, *(b[0] > a[0] + a[1].count("\n") for a, b in itertools.pairwise(found))]
    if (index := find_header(rows, after_gap, wanted)) is None:
        return None
    header, body = rows[index], rows[index + 1 :]
    rank = count_wanted(header, wanted), len(header) > 1, agreement(header, body)
    return _Reading(syntax, found[index], header, body, rank)


def _is_padded(syntax: Csv, head: str) -> bool:
    """Whether a space follows every delimiter of the header, and of the first rows that have no quotes."""
    rows = itertools.islice(_rows(head, syntax, syntax.first_line), SAMPLE_ROWS)
    lines = [syntax.header, *(text.strip() for _, text in rows if '"' not in text)]
    cells = [cell for line in lines for cell in line.split(syntax.delimiter)[1:] if cell]
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


def _shows_quoting(syntax: Csv, head: str) -> bool:
    """Whether the header is quoted, a quote is doubled, or some record can only be one of several lines."""
    records = (list(_stream(text)) for _, text in _rows(head, syntax, syntax.first_line) if '"' in text)
    return (
        '"' in syntax.header
        or '""' in head
        or any(len(lines) > 1 and not syntax.look_like_rows(lines) for lines in records)
    )
