"""Finds the columns of text files at launch, from a sample whose size does not grow with the input."""

import json
from collections.abc import Callable, Iterator, Sequence

from beam_llm.connectors.files.csv_syntax import Csv
from beam_llm.connectors.files.decoding import to_bytes
from beam_llm.connectors.files.layout import Layout
from beam_llm.connectors.files.reader import SAMPLE_FILES, map_sample, sample_files
from beam_llm.connectors.files.records import MAX_COLUMNS, Lines, Record
from beam_llm.connectors.files.shapes import Leaf, Shape, widen
from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.storage import File

SAMPLE_BYTES = 32 << 20
SEARCH_BYTES = 256 << 20
# A short row takes longer to look at than its size suggests.
_BYTES_PER_ROW = 128

Inspect = Callable[[File], Layout]


def survey(files: Sequence[File], inspect: Inspect) -> tuple[dict[str, Shape], bool]:
    """The shape of each column, and whether that comes from only a sample."""
    shares = _shares(files, SAMPLE_BYTES)

    def fetch(file: File) -> tuple[Layout, list[Record | None]]:
        layout = inspect(file)
        return layout, [] if isinstance(layout.syntax, Csv | Lines) else list(_rows(layout, shares[file]))

    shapes: dict[str, Shape] = {}
    sampled = len(shares) < len(files)
    for layout, found in map_sample(fetch, files):
        if isinstance(layout.syntax, Lines):
            shapes[layout.syntax.column], sampled = Leaf.TEXT, False
        elif isinstance(layout.syntax, Csv):
            shapes |= dict.fromkeys(filter(None, layout.syntax.names), Leaf.TEXT)
        else:
            _learn(shapes, layout, filter(None, found))
            sampled |= None in found[-1:]
    return shapes, sampled


def add_late_columns(
    shapes: dict[str, Shape], wanted: Sequence[str], files: Sequence[File], inspect: Inspect, is_csv: bool
) -> None:
    """Adds the wanted columns that the sample lacks, unless they are surely or probably not in the input."""
    if not (missing := [name for name in wanted if name not in shapes]):
        return
    shares = _shares(files, SEARCH_BYTES)
    is_whole = len(shares) == len(files)
    seen: set[str | None] = set()
    if not is_csv:
        seen = seen.union(*map_sample(lambda file: _search(inspect(file), missing, shares[file]), files))
    has_others = len(missing) < len(wanted) or bool(seen - {None})
    for name in missing:
        if name not in seen:
            if is_whole and None not in seen:
                continue
            unseen = f'No row in a sample of the input has the column "{name}".'
            if not has_others or did_you_mean(name, shapes):
                progress.warn(f"{unseen} If later rows have it, name it in input_schema.")
                continue
            progress.warn(f"{unseen} It is null wherever a row lacks it.")
        shapes[name] = Leaf.TEXT if is_csv else Leaf.ANY


def _shares(files: Sequence[File], budget: int) -> dict[File, int]:
    chosen = sample_files(files)
    total = sum(file.size for file in chosen) or 1
    return {file: max(budget * file.size // total, budget // SAMPLE_FILES) for file in chosen}


def _rows(layout: Layout, budget: int) -> Iterator[Record | None]:
    """The file's first rows, and then None if it has more."""
    with layout.whole().open() as found:
        for record in found:
            if layout.syntax.skip_reason(text := record[1]):
                continue
            if budget < 0:
                yield None
                return
            budget -= len(text if text.isascii() else to_bytes(text)) + _BYTES_PER_ROW
            yield record


def _learn(shapes: dict[str, Shape], layout: Layout, found: Iterator[Record]) -> None:
    complaint, notes = "", set[str]()
    for record in found:
        try:
            values = layout.parse(record[1], notes)
        except ValueError as error:
            complaint = complaint or layout.complaint(record, error)
            continue
        for name, value in values.items():
            shapes[name] = widen(shapes.get(name), value)
        if len(shapes) > MAX_COLUMNS:
            raise ConfigurationError(
                f"{layout.file.path} has more than {MAX_COLUMNS:,} different keys. Give one object for each "
                "row, with the columns as its keys."
            )
    if complaint and not shapes:
        raise ConfigurationError(f"no row can be read as JSON. Check input_format. {complaint}")


def _search(layout: Layout, names: Sequence[str], budget: int) -> set[str | None]:
    """Those of the names that rows have, and None if the budget ran out. Parses only likely rows."""
    seen: set[str | None] = set()
    spellings = {json.dumps(n, ensure_ascii=each)[1:-1].lower() for n in names for each in (False, True)}
    for record in _rows(layout, budget):
        if record is None:
            return seen | {None}
        if any(map(record[1].lower().__contains__, spellings)):
            try:
                seen.update(layout.parse(record[1], set()).keys() & names)
            except ValueError:
                continue
            if len(seen) == len(names):
                break
    return seen
