"""The HTML report, read as a browser would parse it."""

import json
import pickle
import re
from html.parser import HTMLParser

import pyarrow as pa
import pytest

from beam_llm import JobError, run_inference
from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.job.charts import Charts
from beam_llm.job.report import report_file
from tests.job.test_remote import PORTABLE
from tests.support.jobs import run_job
from tests.support.stand_in import MODEL, prompt_text

MARKUP = """</dd></title></style><script>alert(1)</script><img src=x onerror=alert(2)>"'&amp; {{ 7 * 7 }}"""
PAGE_TAGS = (
    "html head meta title style body h1 h2 h3 p div span b i table tr th td dl dt dd svg polygon polyline"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])

    def after(self, text, count):
        start = self.texts.index(text) + 1
        return self.texts[start : start + count]

    def attributes(self, name):
        return [attributes[name] for _, attributes in self.tags if name in attributes]


def test_markup_in_rows_names_and_answers_stays_text(server, tmp_path):
    answers = {"good": json.dumps({"team": MARKUP}), "bad": f"{MARKUP} \N{RIGHT-TO-LEFT OVERRIDE}"}
    server.intercept = lambda body, request: {"content": answers.get(prompt_text(body), answers["good"])}
    rows = [
        {"prompt": "good", MARKUP: "x"},
        {"prompt": "good", MARKUP: "y"},
        {"prompt": "bad", MARKUP: f"cell {MARKUP}"},
        {"prompt": "\ud800"},
    ]
    files = {"output_table": tmp_path / "<u>out.jsonl", "report": tmp_path / "report.HTML"}

    run = run_inference(rows, MODEL, endpoint=server.url, output_schema="team string", **files)

    page = Page(files["report"].read_text())
    assert {tag for tag, _ in page.tags} <= set(PAGE_TAGS.split())
    assert not [name for _, attributes in page.tags for name in attributes if re.match("on|src|href", name)]
    assert "default-src 'none'" in page.attributes("content")[0]
    assert page.after("model_output.team", 2) == [MARKUP, "2"]
    assert page.after("bad", 2) == [MARKUP, f"cell {MARKUP}"]
    assert page.after("model_output_raw", 1) == [answers["bad"]]
    assert "\\ud800" in page.texts
    assert not {"script", "img", "u"} & {tag for tag, _ in Page(run._repr_html_()).tags}


def test_a_job_on_another_runner_draws_what_its_workers_counted(server, tmp_path):
    server.intercept = lambda body, request: {"content": "no" if "7" in prompt_text(body) else "yes"}
    source, report = tmp_path / "in.txt", tmp_path / "report.html"
    source.write_text("\n".join([*(f"row {number:03}" for number in range(100)), "x" * 10_000]))
    options = {"runner": "PortableRunner", "pipeline_options": PORTABLE, "output_choices": ["yes", "no"]}

    run_job(source, tmp_path / "out.jsonl", endpoint=server.url, report=report, **options)

    page = Page(report.read_text())
    assert page.after("model_output", 6) == ["yes", "81", "81%", "no", "19", "19%"]
    assert page.after("100 served from cache (50%)", 1) == ["100 computed"]
    assert page.after("model_output_completion_tokens", 1) == ["4 in each of 100 rows."]
    assert page.after("prompt_too_long", 1) == ["1 of 101 rows"]
    assert f"{'x' * 400}… (10,000 characters)" in page.texts
    xs, ys = zip(
        *(map(float, point.split(",")) for point in page.attributes("points")[1].split()), strict=True
    )
    assert (list(xs), list(ys)) == (sorted(xs), sorted(ys, reverse=True))
    assert (xs[0], ys[0], xs[-1], ys[-1]) == (0, 100, 100, 0)


def test_the_page_says_running_and_then_why_the_job_failed(server, tmp_path):
    report, seen = tmp_path / "report.html", []
    server.intercept = lambda body, request: seen.append(Page(report.read_text()).texts)

    with pytest.raises(JobError):
        run_job([{"prompt": "a"}, {"prompt": ""}], None, endpoint=server.url, report=report, max_error_rate=0)

    page = Page(report.read_text())
    assert "Running" in seen[0]
    assert page.after("Failed", 3)[2].startswith("1 of 2 rows failed")
    assert page.after("invalid_input", 1) == ["1 of 2 rows"]


def bundle(number):
    """A thousand rows, whose replies came over an hour. Some fields are labels, and some are not."""
    rows = range(number * 1000, (number + 1) * 1000)
    answers = [{"name": f"person {n}", "stars": n % 5, "tags": ["a", "b"][: n % 3]} for n in rows]
    batch = pa.record_batch(
        {"out": answers, "out_prompt_tokens": [n + 1 for n in rows], "vector": [[0.5, 1.5]] * 1000}
    )
    [block], charts = Block.from_arrow(batch, ""), Charts()
    block.errors[::2] = [RowError("rejected", f"row {n}") for n in rows[::2]]
    charts.add(block, [n * 3.6 for n in rows], ["out", "vector"])
    return charts


def test_what_is_kept_for_the_page_stays_small_and_its_counts_exact():
    total = Charts()
    for number in range(50):
        total.merge(bundle(number))

    assert len(pickle.dumps(total)) < 12_000
    assert total.timeline.rows.total() == 50_000
    page = Page(report_file("x.html", {"status": "DONE", "seconds": 180_000}, total).decode())
    assert [text for text in page.texts if text.startswith(("out.", "vector"))] == ["out.stars", "out.tags"]
    assert page.after("out.stars", 15) == [text for stars in "01234" for text in (stars, "10,000", "20%")]
    assert page.after("out.tags", 5) == ["a", "33,333", "67%", "b", "16,666"]
    bins = page.attributes("title")
    assert (len(bins), bins[1]) == (25, "2,048 to 4,095 tokens: 2,048 rows")
