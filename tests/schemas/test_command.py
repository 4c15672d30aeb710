"""Schema files go through the whole command."""

import json

from tests.schemas.test_compiler import TEXT, record
from tests.support.jobs import command, read_jsonl, write_jsonl
from tests.support.stand_in import MODEL


def run(server, folder, schema):
    (folder / "schema.json").write_text(json.dumps(schema, indent=2), encoding="utf-8-sig", newline="\r\n")
    return command(
        "run",
        input=write_jsonl(folder / "in.jsonl", ["Describe the book."]),
        output=folder / "out.jsonl",
        model=MODEL,
        endpoint=server.url,
        output_schema_file=folder / "schema.json",
    )


def test_a_pasted_response_format_gives_a_typed_answer(server, tmp_path):
    book = record(
        title={**TEXT, "pattern": "^[^\n]+$"},
        author={**TEXT, "nullable": True},
        price={"type": "number", "multipleOf": 0.01},
    )
    book["dependencies"] = {"price": {"required": ["title"]}, "title": ["price"]}
    answer = {"title": "Beowulf", "author": None, "price": 19.99}
    server.intercept = lambda body, request: {"content": json.dumps(answer)}
    status, _, errors = run(
        server, tmp_path, {"type": "json_schema", "json_schema": {"name": "b", "schema": book}}
    )

    assert status == 0, errors
    assert [row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")] == [answer]
    assert server.requests[-1]["response_format"]["json_schema"]["schema"]["properties"] == {
        "title": {**TEXT, "pattern": r"^[^\n]+$"},
        "author": {"anyOf": [TEXT, {"type": "null"}]},
        "price": {"type": "number"},
    }
