import contextlib
import signal
import subprocess
import sys

import requests
from aiohttp.test_utils import unused_port

from tests.support import stand_in
from tests.support.engines import wait_until
from tests.support.jobs import read_jsonl, run_job
from tests.support.stand_in import answer_to

PROMPTS = [f"row {index}" for index in range(400)]


def answered_by(port):
    """The stand-in's count of answers, or None if it does not listen."""
    with contextlib.suppress(requests.ConnectionError):
        return float(requests.get(f"http://127.0.0.1:{port}/metrics").text.split()[-1])
    return None


def test_every_row_is_answered_once_when_one_of_two_endpoints_is_killed_half_way(server, tmp_path):
    port, answered_before_kill = unused_port(), []
    doomed = subprocess.Popen([sys.executable, "-I", stand_in.__file__, f"--port={port}", "--delay=0.01"])

    def kill_half_way(body, request):
        if not answered_before_kill and server.answered + (count := answered_by(port)) >= len(PROMPTS) / 2:
            answered_before_kill.append(count)
            doomed.kill()

    server.delay, server.intercept = 0.01, kill_half_way
    options = {"endpoint": [f"http://127.0.0.1:{port}/v1", server.url], "max_in_flight": 8}
    try:
        wait_until(lambda: answered_by(port) is not None)
        report = run_job(
            [{"prompt": prompt} for prompt in PROMPTS],
            tmp_path / "out.jsonl",
            max_request_retries=2,
            **options,
        )
        assert doomed.wait(10) == -signal.SIGKILL
    finally:
        doomed.kill()
        doomed.wait()

    answers = [(row["prompt"], row["model_output"]) for row in read_jsonl(tmp_path / "out.jsonl")]
    assert sorted(answers) == sorted((prompt, answer_to(prompt)) for prompt in PROMPTS)
    assert (report["rows"], report["error_rows"]) == (len(PROMPTS), 0)
    assert answered_before_kill[0] > 0
    # Only requests that were in flight at the kill may have been paid for twice.
    assert answered_before_kill[0] + server.answered <= len(PROMPTS) + 2 * options["max_in_flight"]
