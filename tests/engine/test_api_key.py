"""Which endpoint gets which key, and that no key comes back out."""
# ruff: noqa: F811

import json
import logging

import apache_beam as beam
import pyarrow.parquet as pq
import pytest
from aiohttp import web

import beam_llm
from beam_llm import ConfigurationError
from tests.dataflow.test_description import unpacked, vault  # noqa: F401
from tests.engine.sending import engine, numbered, outcomes
from tests.support.jobs import read_jsonl, run_job
from tests.support.stand_in import MODEL, StandIn, error, event_stream

KEY = "sk-Zq81/xT+v0secretW4="
SECRET = "projects/test-project/secrets/endpoint-key"


def rows(*prompts):
    return [{"prompt": prompt} for prompt in prompts]


def everything_in(*folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    return "\n".join(
        str(pq.read_table(file).to_pylist()) if file.suffix == ".parquet" else file.read_text()
        for file in files
    )


@pytest.mark.parametrize("variable", ["BEAM_LLM_API_KEY", "OPENAI_API_KEY"])
@pytest.mark.parametrize("inside", ["\n", "\x1b", "“"])
def test_a_key_that_no_header_can_hold_is_refused_unprinted(server, tmp_path, monkeypatch, variable, inside):
    server.key = KEY
    monkeypatch.setenv(variable, f"secret{inside}secret")

    with pytest.raises(ConfigurationError, match=f"{variable} holds a line break") as caught:
        run_job(rows("a"), tmp_path / "out.jsonl", endpoint=server.url)
    assert "secret" not in str(caught.value)


def test_openais_key_goes_only_to_the_endpoint_that_asks_and_the_job_says_so(
    server, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    with StandIn() as locked:
        locked.key = KEY
        endpoint = [server.url, locked.url]
        report = run_job(rows(*numbered(40)), tmp_path / "out.jsonl", endpoint=endpoint, max_in_flight=4)

    assert (report["rows"], report["error_rows"]) == (40, 0)
    assert server.answered and locked.answered
    assert server.authorizations == {None}
    [note] = report["notes"]
    assert note.startswith(f"{locked.url} asked for a key, so it is sent OPENAI_API_KEY")
    assert caplog.messages.count(note) == 1


@pytest.mark.parametrize(
    ("status", "message", "sent"),
    [(401, "refused the key in OPENAI_API_KEY", {None, f"Bearer {KEY}"}), (403, "only after a 401", {None})],
)
def test_only_a_401_gets_openais_key_and_only_once(server, monkeypatch, status, message, sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.intercept = lambda body, request: error(status, "no")

    with pytest.raises(ConfigurationError, match=message):
        outcomes(engine(endpoint=server.url), ["a"])
    assert (server.authorizations, len(server.requests)) == (sent, len(sent))


def test_our_own_key_is_never_followed_by_openais(server, monkeypatch):
    monkeypatch.setenv("BEAM_LLM_API_KEY", "wrong")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.key = KEY

    with pytest.raises(ConfigurationError, match="refused the key"):
        outcomes(engine(endpoint=server.url), ["a"])
    assert server.authorizations == {"Bearer wrong"}


def test_an_echoed_key_reaches_no_row_report_log_or_checkpoint(server, tmp_path, home, monkeypatch, caplog):
    escaped = json.dumps({"choices": [{"text": KEY}]}).replace("/", "\\/").replace("+", "\\u002B")
    replies = {
        "answer": lambda: {"content": f"you sent {KEY}"},
        "escaped": lambda: web.Response(text=escaped),
        "refusal": lambda: error(400, f"bad header: Bearer {KEY}"),
        "cut": lambda: error(400, "x" * (1003 - len(KEY)) + KEY),
        "failure": lambda: error(500, KEY),
        "reason": lambda: web.Response(status=400, reason=KEY),
        "page": lambda: web.Response(text=f"<html>{KEY}"),
    }
    server.intercept = lambda body, request: replies.get(body["prompt"], dict)()
    server.root = f"weights for {KEY}"
    monkeypatch.setenv("BEAM_LLM_API_KEY", KEY)
    caplog.set_level(logging.INFO, "beam_llm")

    run_job(
        rows(*replies),
        tmp_path / "out.jsonl",
        endpoint=server.url,
        api="completions",
        max_error_rate=1,
        max_request_retries=1,
        checkpoint_path=tmp_path / "checkpoint",
        report=tmp_path / "report.json",
    )

    answers = {row["prompt"]: row["model_output"] for row in read_jsonl(tmp_path / "out.jsonl")}
    assert (answers["answer"], answers["escaped"]) == ("you sent (hidden)", "(hidden)")
    assert list(tmp_path.rglob("*.parquet"))
    assert "secret" not in everything_in(tmp_path, home) + caplog.text


@pytest.mark.parametrize("size", [1, 5, 100])
def test_a_key_in_a_stream_is_hidden_however_it_is_cut(server, tmp_path, monkeypatch, size):
    @beam_llm.output_formatter(stream=True)
    def joined(row, chunks):
        return "".join(chunk.text for chunk in chunks)

    text = f"yes sk-Z is {KEY}, as it says"
    pieces = [{"delta": {"content": text[at : at + size]}} for at in range(0, len(text), size)]
    events = [{"choices": [piece]} for piece in [*pieces, {"delta": {}, "finish_reason": "stop"}]]
    server.intercept = lambda body, request: event_stream(*events)
    monkeypatch.setenv("BEAM_LLM_API_KEY", KEY)

    options = {"output_formatter": joined, "checkpoint_path": tmp_path / "checkpoint"}
    run_job(rows("a"), tmp_path / "out.jsonl", endpoint=server.url, **options)

    assert read_jsonl(tmp_path / "out.jsonl")[0]["model_output"] == "yes sk-Z is (hidden), as it says"
    assert "secret" not in everything_in(tmp_path)


def test_a_placeholder_key_is_hidden_in_errors_but_leaves_answers_alone(server, tmp_path, monkeypatch):
    monkeypatch.setenv("BEAM_LLM_API_KEY", "EMPTY")
    server.intercept = lambda body, request: error(400, "EMPTY is no key") if body["prompt"] == "b" else None

    run_job(rows("EMPTY", "b"), tmp_path / "out.jsonl", endpoint=server.url, api="completions")

    by_prompt = {row["prompt"]: row for row in read_jsonl(tmp_path / "out.jsonl")}
    assert by_prompt["EMPTY"]["model_output"] == "answer to EMPTY"
    assert by_prompt["b"]["model_output_error"] == "rejected: (hidden) is no key"


def test_a_secrets_key_wins_is_stored_nowhere_and_can_change_between_runs(
    server, vault, tmp_path, home, monkeypatch, caplog
):
    monkeypatch.setenv("BEAM_LLM_API_KEY", "another")
    caplog.set_level(logging.INFO, "beam_llm")
    server.intercept = lambda body, request: {"content": request.headers["Authorization"]}
    options = {"endpoint": server.url, "checkpoint_path": tmp_path / "checkpoint"}

    for version, key, reused in ((1, KEY, 0), (2, f"{KEY}2", 1)):
        server.key, secret = key, f"{SECRET}/versions/{version}"
        vault[secret] = f"{key}\n".encode()
        report = run_job(rows(*numbered(version)), tmp_path / "out.jsonl", api_key_secret=secret, **options)
        assert (report["error_rows"], report["reused_rows"]) == (0, reused)

    assert server.authorizations == {f"Bearer {KEY}", f"Bearer {KEY}2"}
    assert "secretW4" not in everything_in(tmp_path, home) + caplog.text


def test_a_job_graph_holds_the_secrets_name_and_not_its_key(server, vault, tmp_path):
    server.key, vault[f"{SECRET}/versions/latest"] = KEY, KEY.encode()
    pipeline = beam.Pipeline("FnApiRunner")
    step = beam_llm.Generate(MODEL, endpoint=server.url, api_key_secret=SECRET, checkpoint_path=tmp_path)
    _ = pipeline | beam.Create(["a"]) | step

    graph = unpacked(pipeline.to_runner_api().SerializeToString())
    assert server.authorizations == {f"Bearer {KEY}"}
    assert SECRET.encode() in graph and KEY.encode() not in graph


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key_secret": KEY}, "api_key_secret: expected the secret's name"),
        ({"api_key_secret": SECRET, "endpoint": None}, "api_key_secret would do nothing without endpoint"),
        ({"api_key_secret": f"{SECRET}-gone"}, "api_key_secret: cannot read .*secretAccessor"),
        ({"api_key_secret": SECRET}, f"refused the key in {SECRET} .*new version"),
    ],
)
def test_a_wrong_secret_stops_the_launch(server, vault, tmp_path, options, message):
    server.key, vault[f"{SECRET}/versions/latest"] = "the right one", KEY.encode()

    with pytest.raises(ConfigurationError, match=message) as caught:
        run_job(rows("a"), tmp_path / "out.jsonl", **{"endpoint": server.url, **options})
    assert KEY not in str(caught.value)
