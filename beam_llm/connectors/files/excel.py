"""Reads one sheet of each Excel workbook."""

import datetime
import functools
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from beam_llm.connectors.files.columns import DeclaredColumns, check_declared
from beam_llm.connectors.files.header import SAMPLE_ROWS, column_names, find_header
from beam_llm.connectors.files.reader import SAMPLE_FILES, Reader, map_sample
from beam_llm.connectors.files.records import count_wanted
from beam_llm.core import storage
from beam_llm.core.block import BLOCK_ROWS, Block, ReadLog
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.storage import File

# The first whose kinds include all of a column's values is its type. Any other mixture is text.
_TYPES: dict[pa.DataType, set[type]] = {
    pa.string(): {str},
    pa.bool_(): {bool},
    pa.int64(): {int},
    pa.float64(): {int, float},
    pa.date32(): {datetime.date},
    pa.timestamp("us"): {datetime.date, datetime.datetime},
    pa.time64("us"): {datetime.time},
    pa.duration("us"): {datetime.timedelta},
}


@dataclass(frozen=True)
class _Sheet:
    name: str
    hits: int
    """How many of the wanted columns its header has."""
    rows: list[tuple[int, list[Any]]]
    """The rows that are not empty, from the header on, each after its number."""
    skipped: Counter[str]


class ExcelReader(Reader):
    def __init__(
        self, files: Sequence[File], *, sheet: str | None, schema: pa.Schema | None, wanted: Sequence[str]
    ) -> None:
        self._sheet = sheet
        self._wanted = tuple(wanted if schema is None else schema.names)
        kinds: dict[str, set[type]] = {}
        for found in map_sample(self._kinds, files):
            for name, each in found.items():
                kinds.setdefault(name, set()).update(each)
        self._declared = None if schema is None else DeclaredColumns(schema, cells=True)
        if self._declared:
            if kinds and len(files) <= SAMPLE_FILES:
                check_declared(self._wanted, list(kinds), files[0].path)
            self.schema = self._declared.schema
        else:
            self.schema = pa.schema(
                (name, next((type_ for type_, held in _TYPES.items() if each <= held), pa.string()))
                for name, each in (kinds or {name: set() for name in self._wanted}).items()
            )

    def cut(self, file: File, limit: int | None) -> Iterator[tuple[int, Block]]:
        names, sheet, log = self._load(file)
        rows = sheet.rows[1:][:limit]
        for start in range(0, len(rows) or 1, BLOCK_ROWS):
            values: list[dict[str, Any]] = []
            errors: list[RowError | None] = []
            for number, cells in rows[start : start + BLOCK_ROWS]:
                try:
                    values.append(self._arrange(dict(zip(names, cells, strict=True))))
                    errors.append(None)
                except ValueError as error:
                    where = f'{file.path}, sheet "{sheet.name}", row {number}'
                    values.append(dict.fromkeys(self.schema.names))
                    errors.append(RowError("invalid_input", f"{where}: the row {error}"))
            yield len(values), Block.from_values(values, errors, self.schema, None if start else log)

    def is_loaded(self, piece: Block) -> bool:
        return True

    def blocks(self, piece: Block) -> list[Block]:
        return [piece]

    def _arrange(self, found: dict[str, Any]) -> dict[str, Any]:
        if self._declared:
            return self._declared.arrange({name: _text(value) for name, value in found.items()})
        values = dict.fromkeys(self._types)
        for name, value in found.items():
            type_ = self._types.get(name)
            if type_ == pa.string():
                values[name] = _text(value)
            elif type(value) in _TYPES.get(type_, ()):
                is_midnight = type(value) is datetime.date and type_ != pa.date32()
                values[name] = datetime.datetime.combine(value, datetime.time()) if is_midnight else value
            elif value != "":
                raise ValueError(f'has a value in "{name}" unlike the sampled files\'. Give input_schema')
        return values

    @functools.cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return {field.name: field.type for field in self.schema}

    def _kinds(self, file: File) -> dict[str, set[type]]:
        names, sheet, _ = self._load(file)
        return {
            name: {type(cells[index]) for _, cells in sheet.rows[1:] if cells[index] != ""}
            for index, name in enumerate(names)
            if name
        }

    def _load(self, file: File) -> tuple[list[str], _Sheet, ReadLog]:
        """The sheet that is named, or else the one with the wanted columns. Its columns' names come first."""
        try:
            book = CalamineWorkbook.from_filelike(io.BytesIO(storage.read(file.path)))
            sheets = [sheet for name in self._candidates(book, file) if (sheet := self._read(book, name))]
        except CalamineError as error:
            raise ConfigurationError(
                f"{file.path} cannot be read as an Excel workbook ({error}). Save it again as .xlsx, with "
                "no password, or give input_format."
            ) from None
        if not sheets:
            return [], _Sheet("", 0, [], Counter()), ReadLog()
        best = max(sheets, key=lambda sheet: sheet.hits)
        if len(rivals := [sheet.name for sheet in sheets if sheet.hits == best.hits]) > 1:
            which = "several" if best.hits else "none"
            raise ConfigurationError(
                f"{which} of the sheets of {file.path} have the job's columns. Give `sheet`, one of: "
                f"{', '.join(rivals)}."
            )
        notes = {f'of several sheets, only "{best.name}" was read'} if len(sheets) > 1 else set()
        header, *body = ([_text(cell) for cell in cells] for _, cells in best.rows)
        names = column_names(header, body, self._wanted, f'{file.path}, sheet "{best.name}"')
        return names, best, ReadLog(best.skipped, notes)

    def _candidates(self, book: CalamineWorkbook, file: File) -> list[str]:
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if self._sheet is None:
            return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        names = [sheet.name for sheet in sheets]
        if self._sheet not in names:
            raise ConfigurationError(
                f'{file.path} has no sheet "{self._sheet}".{did_you_mean(self._sheet, names)} '
                f"(sheets: {', '.join(names)})"
            )
        return [self._sheet]

    def _read(self, book: CalamineWorkbook, name: str) -> _Sheet | None:
        grid = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        rows = [
            (number, list(map(_value, cells)))
            for number, cells in enumerate(grid, 1)
            if any(not isinstance(cell, str) or cell.strip() for cell in cells)
        ]
        first = [[_text(cell) for cell in cells] for _, cells in rows[:SAMPLE_ROWS]]
        after_gap = [False, *(b[0] > a[0] + 1 for a, b in itertools.pairwise(rows[:SAMPLE_ROWS]))]
        if (index := find_header(first, after_gap, self._wanted)) is None:
            return None
        skipped = Counter(title=index, empty=len(grid) - len(rows))
        return _Sheet(name, count_wanted(first[index], self._wanted), rows[index:], +skipped)


def _value(cell: Any) -> Any:
    """Excel holds whole numbers as floats too."""
    if type(cell) is not float:
        return cell
    return int(cell) if cell.is_integer() and abs(cell) <= 2**53 else cell


def _text(value: Any) -> str:
    """A cell as the text formats spell it."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    return str(value).lower() if isinstance(value, bool) else str(value)
