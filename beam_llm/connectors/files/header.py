"""Finds the header of a CSV file or a sheet, under whatever was put above it, and names the columns."""

import re
from collections import Counter
from collections.abc import Sequence

from beam_llm.connectors.files.records import MAX_COLUMNS, count_wanted, fold, respell
from beam_llm.core.errors import ConfigurationError

SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 20
_NUMBER = re.compile(r"\s*-?\d[\d.]*+\s*")

Rows = Sequence[Sequence[str]]


def find_header(rows: Rows, after_gap: Sequence[bool], wanted: Sequence[str]) -> int | None:
    """The header's index among the first rows that are not empty. An unreadable row has no cells.

    `after_gap` says of each row whether an empty one is above it.
    """
    candidates = [i for i, cells in enumerate(rows[: _MAX_TITLE_ROWS + 1]) if cells]
    candidates = [i for i in candidates if _may_be_header(i, rows, after_gap[i])]
    if not candidates:
        return None
    best = max(candidates, key=lambda index: _rank(rows[index], rows[index + 1 :], wanted))
    if count_wanted(rows[best], wanted):
        return best
    usual = Counter(map(_filled, rows)).most_common(1)[0][0]
    full = (i for i in candidates if 2 * _filled(rows[i]) > usual or _heads_an_index(rows[i]))
    return next(full, candidates[0]) if rows[0] else None


def agreement(header: Sequence[str], body: Rows) -> float:
    """The share of the rows that are as wide as the header."""
    named = _width(header)
    fitting = sum(len(cells) >= named and _width(cells) <= len(header) for cells in body)
    return fitting / len(body) if body else 1.0


def column_names(header: Sequence[str], body: Rows, wanted: Sequence[str], where: str) -> list[str]:
    """A distinct name for each column that has a heading or values, and "" for any other."""
    names = [cell.replace("\ufeff", "").strip() for cell in header]
    for name in wanted:
        close = [other for other in names if fold(other) == fold(name)]
        if len(close) > 1 and close.count(name) != 1:
            raise ConfigurationError(f'{where}: {len(close)} columns are called "{name}". Rename one.')
    if _width(names) > MAX_COLUMNS:
        raise ConfigurationError(f"{where} has more than {MAX_COLUMNS:,} columns. Check its line ends.")
    used = {index for cells in body for index, cell in enumerate(cells) if cell.strip()}
    names = [name or (f"column_{i + 1}" if i in used else "") for i, name in enumerate(names)]
    return _numbered(respell(names, wanted))


def _rank(cells: Sequence[str], body: Rows, wanted: Sequence[str]) -> tuple[int, bool, int, bool]:
    """The first of the highest rank is the header. Both a title and a value can equal a wanted name."""
    is_typical = _heads_an_index(cells) or (_filled(cells) > 1 and not any(map(_NUMBER.fullmatch, cells)))
    fits = 2 * sum(len(row) == len(cells) for row in body) > len(body)
    return (
        count_wanted(cells, wanted),
        fits,
        len({cell.strip() for cell in cells}.intersection(wanted)),
        is_typical,
    )


def _heads_an_index(cells: Sequence[str]) -> bool:
    """Whether the row is as pandas and R write a header: no name for the index, then a name for all."""
    return not cells[0].strip() and all(cell.strip() for cell in cells[len(cells) - _filled(cells) :])


def _may_be_header(index: int, rows: Rows, after_gap: bool) -> bool:
    """Whether all above the row can be a title: narrower, a comment, or set apart by an empty row.

    Without this, a value that equals a wanted name would turn the rows above it into a title.
    """
    if index == 0 or (index == 1 and len(rows[0]) == len(rows[1]) == 1):
        return True
    return (after_gap and index <= 3 and all(_filled(cells) <= 2 for cells in rows[:index])) or all(
        _filled(cells) < _filled(rows[index]) or "".join(cells).startswith("#") for cells in rows[:index]
    )


def _numbered(names: list[str]) -> list[str]:
    """The names with `_2`, `_3` and so on after repeats."""
    taken, seen, distinct = set(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        if name and seen[name] > 1:
            while f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            name = f"{name}_{seen[name]}"
            taken.add(name)
        distinct.append(name)
    return distinct


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(cells: Sequence[str]) -> int:
    """The number of cells without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
