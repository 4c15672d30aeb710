"""`retry_errors`. tests/slow/test_merge.py runs the first on every other kind of output."""

import pytest

from beam_llm import ConfigurationError, run_inference
from tests.merge.support import Output, numbered
from tests.support.stand_in import MODEL, answer_to


@pytest.fixture(params=["jsonl", "delta"])
def output(request):
    return Output(request.param, request)


def test_three_failed_rows_of_500_cost_three_requests(output):
    rows, failing = numbered(500), ["row 123", "row 499", "row 7"]
    output.run(rows, failing)
    before = output.by_id()
    report = output.run(rows, retry_errors=True, max_new_tokens=9)
    after = output.by_id()

    assert (sorted(output.server.prompts), report["requests"], report["error_rows"]) == (failing, 3, 0)
    assert {body["max_tokens"] for body in output.server.requests} == {9}
    for key in (7, 123, 499):
        old, new = before.pop(key), after.pop(key)
        assert (new["model_output"], new["model_output_error"]) == (answer_to(f"row {key}"), None)
        assert new["model_output_row_id"] == old["model_output_row_id"]
    assert after == before


def test_a_retry_needs_no_input_if_the_output_has_its_columns(request):
    output = Output("jsonl", request)
    output.run([*numbered(3), {"id": 3, "prompt": ""}], ["row 1"])
    lines = set(output.path.read_text().splitlines())
    options = {"endpoint": output.server.url, "retry_errors": True, "prompt_template": "Again: {{ prompt }}"}
    run = run_inference(None, MODEL, output.location, **options)
    report, row = run.get_result(), output.by_id()[1]

    assert run.to_arrow().to_pylist()[-1] == row
    assert (row["prompt"], row["model_output"]) == ("row 1", answer_to("Again: row 1"))
    assert len(lines & set(output.path.read_text().splitlines())) == 3
    assert "error rows that were not retried, since the input does not have them: 1" in report["notes"]


@pytest.mark.parametrize(
    ("kind", "content", "rows", "message"),
    [
        ("jsonl", "", numbered(1), "has no rows to retry"),
        ("jsonl", '{"id": 0, "label_error": null}', numbered(1), "Give the output_column"),
        ("jsonl", '{"id": 0, "model_output_error": null}', numbered(1), "Give the pk_column"),
        ("jsonl", '{"id": 0, "model_output_error": null}', None, "give the job's input too"),
        ("csv", "prompt,model_output_error\na,b\n", None, "Give the input too"),
    ],
)
def test_a_retry_of_another_jobs_output_is_refused(request, kind, content, rows, message):
    output = Output(kind, request)
    output.path.write_text(content)

    with pytest.raises(ConfigurationError, match=message):
        output.run(rows, retry_errors=True)
