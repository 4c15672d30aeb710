"""`field_columns`: how fields are shown, which order is chosen, and how it is kept."""

import itertools
import json
import random
import re

import apache_beam as beam
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import beam_llm
from beam_llm import ConfigurationError, JobError
from beam_llm.cli.summary import summary_lines
from beam_llm.core.paths import cache_home
from beam_llm.job import field_order
from beam_llm.job.prepare import open_input, with_field_orders
from beam_llm.job.spec import JobSpec
from tests.support.jobs import run_job, write_jsonl
from tests.support.stand_in import MODEL

FIELDS = {"prompt_template": "{{ fields }}", "field_columns": ["question", "manual"]}
ROWS = [{"question": f"question {index}", "manual": "a long manual " * 9} for index in range(6)]
GROWN = [*ROWS, *({"question": "why " * 99, "manual": f"manual {index}"} for index in range(30))]


def chosen(server, table, columns, template="{{ fields }}", **options):
    job = {"output_table": "out.jsonl", "model_name": MODEL, "endpoint": server.url}
    spec = JobSpec.parse(
        **job, input_source=table, prompt_template=template, field_columns=columns, **options
    )
    return with_field_orders(spec, *open_input(spec, {}), None).tasks[0].prompter.field_columns


def joined(seed, rows):
    """Orders joined to their product, its brand, and a customer who mostly buys one product."""
    chance = random.Random(seed)

    def texts(count):
        words = chance.choice([2, 8, 30, 100])
        return [f"{index} " + "word " * chance.randint(words // 2, words) for index in range(count)]

    products, customers = (texts(chance.choice([20, rows // 40, rows // 4])) for _ in range(2))
    brands, channels, loyalty = texts(12), texts(3), chance.choice([0, 0.8])
    table = []
    for note in texts(rows):
        customer = chance.randrange(len(customers))
        product = customer % len(products) if chance.random() < loyalty else chance.randrange(len(products))
        own = {
            "product": products[product],
            "brand": brands[product % 12],
            "channel": chance.choice(channels),
        }
        table.append({"note": note, "customer": customers[customer], **own})
    return table


def floors(table):
    """For each order, the words in the tree of the rows' lines."""
    names = list(table[0])
    words = {text: text.count(" ") + 2 for row in table for text in row.values()}
    added = {}
    for size in range(1, len(names) + 1):
        for group in itertools.combinations(names, size):
            distinct = set(zip(*([row[name] for row in table] for name in group), strict=True))
            for name, column in zip(group, zip(*distinct, strict=True), strict=True):
                added[frozenset(group), name] = sum(map(words.get, column))
    return {
        order: sum(added[frozenset(order[: at + 1]), name] for at, name in enumerate(order))
        for order in itertools.permutations(names)
    }


def check_against_all_orders(server, monkeypatch, tmp_path, seed):
    """The sample is an eighth of the table, which is unsorted, and then sorted in two ways."""
    monkeypatch.setattr(field_order, "SAMPLE_CELLS", 5 * 2000)
    table = joined(seed, 16_000)
    costs = floors(table)
    for key in (None, "product", "customer"):
        rows = pa.Table.from_pylist(sorted(table, key=lambda row: row[key]) if key else table)
        path = tmp_path / ("in.csv" if seed % 2 else "in.parquet")
        (pyarrow.csv.write_csv if seed % 2 else pq.write_table)(rows, path)
        assert costs[chosen(server, path, max(costs, key=costs.get))] <= 1.05 * min(costs.values())


@pytest.mark.parametrize("seed", range(2))
def test_a_sample_finds_an_order_within_5_percent_of_the_best(server, monkeypatch, tmp_path, seed):
    check_against_all_orders(server, monkeypatch, tmp_path, seed)


def test_many_fields_are_ordered_by_what_determines_what(server, tmp_path):
    levels = {f"level {n}": [f"{i % 2**n} " + "word " * 5 * n for i in range(2048)] for n in range(1, 12)}
    write_deltalake(tmp_path / "table", pa.table(levels))
    assert chosen(server, f"delta:{tmp_path}/table", list(levels)[::-1]) == tuple(levels)


def test_a_column_before_the_fields_decides_what_they_can_share(server):
    table = [
        {"shop": i % 20, "owner": f"{i % 20} name", "kind": f"{i // 20 % 3} long " * 9} for i in range(120)
    ]
    assert chosen(server, table, ["owner", "kind"]) == ("kind", "owner")
    assert chosen(server, table, ["kind", "owner"], "{{ shop }}\n{{ fields }}") == ("owner", "kind")


@pytest.fixture
def run(server, tmp_path):
    def run(rows, **options):
        server.requests.clear()
        table = write_jsonl(tmp_path / "in.jsonl", rows)
        return run_job(table, tmp_path / "out.jsonl", endpoint=server.url, **FIELDS | options)

    return run


def test_each_field_is_one_labelled_line(run, server, tmp_path):
    row = {"Full text": "a\r\nb: {{ c }}\u2028d", "none": None, "list": [1, {"é": None}], "fields": 2.5}
    run([row], field_columns=list(row), prompt_template='{{ fields }}\n{{ row["fields"] }}')
    lines = ["Full text: a\\nb: {{ c }}\\nd", "none:", 'list: [1, {"é": null}]', "fields: 2.5", "2.5"]
    assert sorted(server.prompts[0].splitlines()) == sorted(lines)
    assert row.items() <= json.loads((tmp_path / "out.jsonl").read_text()).items()


def test_without_the_option_fields_is_a_column(run, server):
    run([{"fields": "a\nb"}], field_columns=None)
    assert server.prompts == ["a\nb"]


def test_bytes_fail_their_row_alone(server, tmp_path):
    table = [{"question": "a", "manual": b"\xff"}, {"question": "b", "manual": None}]
    report = run_job(table, tmp_path / "out.parquet", endpoint=server.url, **FIELDS)
    assert (report["error_rows"], len(server.prompts)) == (1, 1)


def test_a_named_checkpoint_keeps_the_order_for_a_grown_table_and_for_generate(run, server, tmp_path):
    kept = tmp_path / "kept"
    report = run(ROWS, checkpoint_path=kept, limit=1)
    assert report["field_order"] == {"model_output": ["manual", "question"]}
    assert "  Fields  manual, question" in summary_lines(report)
    assert run(GROWN, checkpoint_path=kept)["reused_rows"] == 1
    assert all(prompt.startswith("manual") for prompt in server.prompts)

    server.requests.clear()
    with beam.Pipeline("FnApiRunner") as pipeline:
        generate = beam_llm.Generate(MODEL, endpoint=server.url, checkpoint_path=kept, **FIELDS)
        _ = pipeline | beam.Create(ROWS) | generate
    assert not server.requests

    (file,) = kept.glob("v1/fields/*.json")
    assert json.loads(file.read_text()) == {"version": 1, "order": ["manual", "question"]}
    file.write_text('{"order": ["manual"]}')
    with pytest.raises(ConfigurationError, match="is damaged"):
        run(ROWS, checkpoint_path=kept)


def test_the_default_checkpoint_keeps_the_order_until_the_job_succeeds(run):
    with pytest.raises(JobError):
        run([*ROWS, {**ROWS[0], "question": "long " * 2000}], max_error_rate=0)
    assert run(GROWN)["reused_rows"] == 6
    assert not list(cache_home().glob("checkpoints/**/fields/*"))
    assert run(GROWN)["field_order"] == {"model_output": ["question", "manual"]}


def test_prompts_share_one_order_and_may_leave_the_fields_out(run, server):
    prompts = {"a": {}, "b": {"prompt_template": "{{ fields }} Why?"}, "c": {"prompt_column": "question"}}
    order = ["manual", "question"]
    assert run(ROWS, prompts=prompts)["field_order"] == {"a": order, "b": order}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_template": "{{ manual }}"}, "field_columns would do nothing. Write {{ fields }}"),
        ({"prompt_template": None}, "field_columns would do nothing"),
        ({"field_columns": "manual,manual"}, "each once"),
        (
            {"field_columns": "manual,qestion"},
            'Did you mean "question"? (columns: question, manual; named by field_',
        ),
        ({"prompts": {"a": {}, "b": {**FIELDS, "prompt_template": "{{ manual }}"}}}, 'prompt "b": field_col'),
    ],
)
def test_mistakes_are_refused(run, options, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        run(ROWS, **options)
