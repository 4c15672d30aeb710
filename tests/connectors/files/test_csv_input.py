import pyarrow as pa
import pytest

from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import outcomes, read, read_blocks, skipped_in, values

CLEAN = 'id,prompt\n007,"Café, s’il vous plaît"\n008,"two\nlines, ""quoted"""\n'
ROWS = [{"id": "007", "prompt": "Café, s’il vous plaît"}, {"id": "008", "prompt": 'two\nlines, "quoted"'}]


def delimited(delimiter):
    return (
        CLEAN.replace("id,", f"id{delimiter}")
        .replace(',"C', f'{delimiter}"C')
        .replace(',"t', f'{delimiter}"t')
    )


SPELLINGS = {
    "clean": CLEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16 tabs": delimited("\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": delimited(";"),
    "excel hint": "sep=:\n" + delimited(":"),
    "spaces": delimited(", "),
    "blank rows": "\n,\n" + CLEAN.replace('"\n', '"\n,\n\n'),
    "title": "Tickets of March\n" + CLEAN,
    "padded title": "Tickets,\nMarch,\n,\n" + CLEAN,
    "empty columns": CLEAN.replace("prompt\n", "prompt,,\n").replace('"\n', '",,\n'),
    "header spaces": CLEAN.replace("id,prompt", " id ,prompt "),
    "joined": CLEAN.replace("008", "id,prompt\n008"),
    "fenced": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("wanted", [[], ["prompt"]])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_rows(tmp_path, spelling, wanted):
    assert values(read(tmp_path, "in.csv", SPELLINGS[spelling], wanted=wanted)) == ROWS


@pytest.mark.parametrize("title", ["", "Prompt\n", "Report, March\n\n", "# a, b, c\n"])
def test_wanted_names_find_the_header_and_spell_it(tmp_path, title):
    contents = title + CLEAN.replace("prompt", " PROMPT")
    assert values(read(tmp_path, "in.csv", contents, wanted=["prompt"])) == ROWS


def test_a_value_that_equals_a_wanted_name_is_not_the_header(tmp_path):
    rows = values(read(tmp_path, "in.csv", "id,kind\n1,prompt\n", wanted=["prompt"]))
    assert rows == [{"id": "1", "kind": "prompt"}]


def test_with_one_column_a_comma_is_text(tmp_path):
    rows = values(read(tmp_path, "in.csv", 'prompt\nHello, world\n"a\nb"\n', wanted=["prompt"]))
    assert rows == [{"prompt": "Hello, world"}, {"prompt": "a\nb"}]


def test_a_malformed_row_spoils_only_itself(tmp_path):
    contents = 'id,prompt\n1,"a\nb"\n2,"never closed\n3,"fine"\n4,too,many\n5\n6,a 5" disk\n7,"cut'
    unclosed = 'the row has a quoted cell that is not closed, or a quote in it not written as ""'
    assert outcomes(read(tmp_path, "in.csv", contents)) == [
        {"id": "1", "prompt": "a\nb"},
        f'line 4: {unclosed}: 2,"never closed',
        {"id": "3", "prompt": "fine"},
        "line 6: the row has 3 cells, and the header 2: 4,too,many",
        "line 7: the row has 1 cells, and the header 2: 5",
        {"id": "6", "prompt": 'a 5" disk'},
        f'line 9: {unclosed}: 7,"cut',
    ]


def test_tsv_may_start_a_cell_with_a_plain_quote(tmp_path):
    rows = values(read(tmp_path, "in.tsv", 'id\tprompt\n1\t"Hi," she said\n2\t"open\n3\tend\n'))
    assert [row["prompt"] for row in rows] == ['"Hi," she said', '"open', "end"]


def test_no_column_is_lost_for_want_of_a_name(tmp_path):
    rows = values(read(tmp_path, "in.csv", ",a,a,b\n0,1,2,\n"))
    assert rows == [{"column_1": "0", "a": "1", "a_2": "2", "b": ""}]


@pytest.mark.parametrize(
    ("contents", "message", "options", "row"),
    [
        ("a,b;c\n1,2;3\n", "Give csv_delimiter", {"csv_delimiter": ";"}, {"a,b": "1,2", "c": "3"}),
        ("a\nПривет\n".encode("cp1251"), "Give `encoding`", {"encoding": "cp1251"}, {"a": "Привет"}),
        ("a\nCafé\n".encode("mac_roman"), "Give `encoding`", {"encoding": "mac_roman"}, {"a": "Café"}),
        (
            "a\n表示です\n".encode("shift_jis"),
            "Give `encoding`",
            {"encoding": "shift_jis"},
            {"a": "表示です"},
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, contents, message, options, row):
    with pytest.raises(ConfigurationError, match=message):
        read(tmp_path, "in.csv", contents)
    assert values(read(tmp_path, "in.csv", contents, **options)) == [row]


def test_two_candidates_for_a_wanted_column_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match='2 columns are called "prompt"'):
        read(tmp_path, "in.csv", "Prompt,PROMPT\na,b\n", wanted=["prompt"])


def test_a_declared_column_must_be_in_the_header(tmp_path):
    with pytest.raises(ConfigurationError, match='Did you mean "prompt"'):
        read(tmp_path, "in.csv", CLEAN, schema=pa.schema({"promt": pa.string()}))


@pytest.mark.parametrize(
    ("contents", "wanted", "texts"),
    [
        (",text\n0,Text\n1,Image\n", "text", ["Text", "Image"]),
        (",text\na,text\nb,Image\n", "text", ["text", "Image"]),
        (",,text\nx,y,TEXT\nx,z,Image\n", "text", ["TEXT", "Image"]),
        ('"","text"\n"1","Image"\n"2","Text"\n', "text", ["Image", "Text"]),
        ("text,\nText,a\nImage,b\n", "text", ["Text", "Image"]),
        ("text,\ntext,1\nImage,2\n", "text", ["text", "Image"]),
        ("text\nImage\nText, please\n", "text", ["Image", "Text, please"]),
        (",kind\na,Text\nb,Image\n", "column_1", ["a", "b"]),
        ("text,\nid,text\n1,Image\n", "text", ["Image"]),
        (",Ticket\nid,text\n1,Image\n", "text", ["Image"]),
    ],
)
def test_a_header_with_an_unnamed_column_is_told_from_a_title(tmp_path, contents, wanted, texts):
    assert [row[wanted] for row in values(read(tmp_path, "in.csv", contents, wanted=[wanted]))] == texts


def test_in_a_table_of_one_column_an_empty_value_is_a_row(tmp_path):
    rows = values(read(tmp_path, "in.csv", 'prompt\na\n""\n\nb\n', wanted=["prompt"]))
    assert [row["prompt"] for row in rows] == ["a", "", "b"]


def test_every_line_that_is_not_a_row_is_counted(tmp_path):
    contents = '```csv\nMarch\nby Sales,\n,\nid,prompt\n1,a\n,\n\n"",""\nid,prompt\n2,b\n```\n'
    blocks = read_blocks(tmp_path, "in.csv", contents, wanted=["prompt"])
    assert sum(map(len, blocks)) == 2
    assert skipped_in(blocks) == {"comment": 2, "title": 2, "empty": 4, "repeated_header": 1}


@pytest.mark.parametrize(
    ("body", "prompts"),
    [
        ('1\t"Stop, he said\n2\tLater\n3\tA disk of 5"\n', ['"Stop, he said', "Later", 'A disk of 5"']),
        ('a\t"Stop\n\nb\t5"\n', ['"Stop', '5"']),
        ('1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ('1\t"Prices\napple\t3"\n', ["Prices\napple\t3"]),
        ('1\t"Prices\n7\t3"\n2\t"two\nlines"\n', ["Prices\n7\t3", "two\nlines"]),
        ('1\t"Prices\n7\t3"\n2\t"a ""b"""\n', ["Prices\n7\t3", 'a "b"']),
    ],
)
def test_stray_quotes_in_tsv_do_not_join_rows(tmp_path, body, prompts):
    assert [row["prompt"] for row in values(read(tmp_path, "in.tsv", "id\tprompt\n" + body))] == prompts


def test_quotes_escaped_with_a_backslash_are_read(tmp_path):
    contents = 'id,prompt\n1,"Say \\"yes\\", or\n\\"no\\""\n2,C:\\dir\n3,"a, \\\\"\n'
    rows = values(read(tmp_path, "in.csv", contents))
    assert [row["prompt"] for row in rows] == ['Say "yes", or\n"no"', "C:\\dir", "a, \\"]


def test_a_backslash_before_a_closing_quote_is_text(tmp_path):
    rows = values(read(tmp_path, "in.csv", 'id,prompt\n1,"a, C:\\"\n2,"{""a"": ""\\""b\\""""}"\n'))
    assert [row["prompt"] for row in rows] == ["a, C:\\", '{"a": "\\"b\\""}']


def test_a_backslash_escape_far_into_a_file_is_named(tmp_path):
    contents = "id,prompt\n" + f"1,{'x' * 2000}\n" * 600 + '2,"Say \\"yes\\" now"\n'
    assert "line 602: " in (last := outcomes(read(tmp_path, "in.csv", contents))[-1])
    assert "but with a backslash" in last


def test_loosely_typed_cells_are_read(tmp_path):
    rows = values(read(tmp_path, "in.csv", 'a,b,c\n x, "y, z" ,"w" \n"1",2\r3, 4\n'))
    assert rows == [{"a": " x", "b": "y, z", "c": "w"}, {"a": "1", "b": "2\r3", "c": " 4"}]
