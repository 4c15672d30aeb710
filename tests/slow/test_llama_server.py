"""Jobs against llama.cpp's server, which takes constraints in other fields than vLLM does."""

import datetime
import re
import socket
import subprocess
import urllib.request
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

from beam_llm import ConfigurationError
from tests.slow import llama
from tests.support.engines import wait_until
from tests.support.jobs import codes, run_job, write_jsonl

PROMPTS = ["Is the sea wet?", "What day was it, and how warm?"]
both_apis = pytest.mark.parametrize("api", ["chat", "completions"])


@pytest.fixture(scope="module")
def endpoint():
    assert llama.WEIGHTS.exists(), "run `python -m tests.slow.llama` first"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --alias smol --ctx-size 1024 --parallel 2 --threads 1 --offline"
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, "llama-server has exited"
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    with subprocess.Popen([llama.SERVER, "--model", llama.WEIGHTS, *flags.split()]) as process:
        try:
            wait_until(is_ready)
            yield f"{url}/v1"
        finally:
            process.kill()


@pytest.fixture
def run(endpoint, tmp_path):
    def rows(prompts=PROMPTS, max_new_tokens=80, **options):
        source, output = write_jsonl(tmp_path / "in.jsonl", prompts), tmp_path / "out.parquet"
        run_job(source, output, "smol", endpoint=endpoint, max_new_tokens=max_new_tokens, **options)
        found = pq.read_table(output).to_pylist()
        assert len(found) == len(prompts)
        return found

    return rows


def test_the_model_answers_and_a_long_prompt_fails_alone(run):
    question, long = "What is the capital of France?", "word " * 2000
    rows = run([question, long], max_new_tokens=12)

    assert codes(rows) == {question: None, long: "prompt_too_long"}
    assert any("Paris" in (row["model_output"] or "") for row in rows)


@both_apis
def test_choices(run, api):
    choices = ["très sûr", 'a "no"']
    for row in run(api=api, output_choices=choices):
        assert (row["model_output_error"], row["model_output"] in choices) == (None, True)


@both_apis
def test_a_schema(run, api):
    for row in run(api=api, output_schema="wet boolean, day date, degrees tinyint, price decimal(3,1)"):
        assert row["model_output_error"] is None
        assert isinstance(row["model_output"]["day"], datetime.date)
        assert None not in row["model_output"].values()


@both_apis
@pytest.mark.parametrize("pattern", ["^[A-C]{2}$", r"^\d\-[\w\.]\/\S$", "^[^\n]{1,5}$"])
def test_a_pattern(run, api, pattern):
    schema = {
        "type": "object",
        "required": ["code"],
        "properties": {"code": {"type": "string", "pattern": pattern}},
    }
    for row in run(api=api, output_schema=schema):
        assert row["model_output_error"] is None
        assert re.search(pattern, row["model_output"]["code"])


def test_a_tuple(run):
    for row in run(output_schema=tuple[bool, bool]):
        assert list(map(type, row["model_output"])) == [bool, bool]


@both_apis
def test_choice_probabilities_are_refused(run, api):
    with pytest.raises(ConfigurationError, match="cannot give choice_probabilities"):
        run(api=api, output_choices=["yes", "no"], choice_probabilities=True)
