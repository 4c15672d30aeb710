import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from beam_llm.connectors.files import FileSource
from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import notes_in, outcomes, rows_of, skipped_in, values

DAY = datetime.date(2024, 2, 29)
MOMENT = datetime.datetime(2024, 2, 29, 13, 5)
TABLE = [["id", "prompt"], [1, "one"], [2, "two"]]
ROWS = [{"id": 1, "prompt": "one"}, {"id": 2, "prompt": "two"}]


def workbook(path, hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


def test_cells_keep_their_types_and_a_mixture_is_text(tmp_path):
    columns = {
        "code": (pa.string(), ["007", None], ["007", ""]),
        "count": (pa.int64(), [12.0, None], [12, None]),
        "price": (pa.float64(), [1.5, 2], [1.5, 2]),
        "paid": (pa.bool_(), [True, False], [True, False]),
        "day": (pa.date32(), [DAY, None], [DAY, None]),
        "at": (pa.timestamp("us"), [MOMENT, DAY], [MOMENT, MOMENT.replace(hour=0, minute=0)]),
        "time": (pa.time64("us"), [MOMENT.time(), None], [MOMENT.time(), None]),
        "mixed": (pa.string(), [12, DAY], ["12", "2024-02-29"]),
        2024: (pa.string(), [None, None], ["", ""]),
    }
    cells = zip(*(written for _, written, _ in columns.values()), strict=True)
    source = FileSource(workbook(tmp_path / "in.xlsx", Data=[list(columns), *cells]))
    assert source.schema == pa.schema({str(name): column[0] for name, column in columns.items()})
    [block] = source.blocks()
    assert repr(list(map(block.column, source.schema.names))) == repr([c[2] for c in columns.values()])


def test_titles_and_empty_rows_are_skipped_and_counted(tmp_path):
    rows = [[], ["Tickets of March"], [], [None, "id", " Prompt"], [None, 1, "one"], [], [None, 2, "two"]]
    source = FileSource(workbook(tmp_path / "in.xlsx", Data=rows), wanted=["prompt"])
    assert (values(rows_of(source)), values(rows_of(source, 1))) == (ROWS, ROWS[:1])
    assert skipped_in(source.blocks()) == {"title": 1, "empty": 3}


def test_pandas_index_is_a_column(tmp_path):
    pd.DataFrame({"text": ["Text", "Image"]}).to_excel(tmp_path / "in.xlsx")
    rows = values(rows_of(FileSource(str(tmp_path / "in.xlsx"), wanted=["text"])))
    assert rows == [{"column_1": 0, "text": "Text"}, {"column_1": 1, "text": "Image"}]


def test_the_one_visible_sheet_with_the_columns_is_read(tmp_path):
    path = workbook(tmp_path / "in.xlsx", ["Old"], Notes=[["Read me"]], Data=TABLE, Old=TABLE[:2], Blank=[])
    source = FileSource(path, wanted=["prompt"])
    assert values(rows_of(source)) == ROWS
    assert notes_in(source.blocks()) == 'of several sheets, only "Data" was read'
    assert values(rows_of(FileSource(path, sheet="Old"))) == ROWS[:1]


def test_sheets_that_all_fit_need_the_option(tmp_path):
    path = workbook(tmp_path / "in.xlsx", March=TABLE[:2], April=TABLE)
    with pytest.raises(ConfigurationError, match="Give `sheet`, one of: March, April"):
        FileSource(path, wanted=["prompt"])
    with pytest.raises(ConfigurationError, match='Did you mean "April"'):
        FileSource(path, sheet="april")
    assert values(rows_of(FileSource(path, sheet="April"))) == ROWS


def test_a_declared_schema_converts_and_an_error_names_the_row(tmp_path):
    path = workbook(tmp_path / "in.xlsx", Data=[["id", "day"], [7, DAY], [], [8, "soon"]])
    source = FileSource(path, schema=pa.schema({"id": pa.string(), "day": pa.date32()}))
    assert outcomes(rows_of(source)) == [
        {"id": "7", "day": DAY},
        'sheet "Data", row 4: the row has a value in "day" that is not date32[day]',
    ]


def test_workbooks_share_their_columns(tmp_path):
    workbook(tmp_path / "a.xlsx", Data=TABLE[:2])
    workbook(tmp_path / "b.xlsx", Data=[["id"], ["B-2"]])
    workbook(tmp_path / "c.xlsx", Data=[])
    rows = values(rows_of(FileSource(str(tmp_path))))
    assert rows == [{"id": "1", "prompt": "one"}, {"id": "B-2", "prompt": None}]
