"""Each task survives a kill while it sends: the next command pays only for what was not yet saved."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest

from tests.chaos.faults import REPLIES_A_FLUSH, run_with_fault
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, score_of, vector_of

TEXTS = [f"row {index} {'x' * index}" for index in range(48)]
IN_FLIGHT = 8
PART = os.environ.get("CHAOS_PART")
INDEX, PARTS = map(int, (PART or "1/1").split("/"))


class Case(NamedTuple):
    options: dict[str, Any] | Callable[..., dict[str, Any]]
    """The job's, or a function of the test's folder and server that gives them."""
    row: Callable[[str], dict[str, Any]]
    """The input row for a text."""
    answer: Callable[[str], Any]
    """What the output must hold for that text."""
    read: Callable[[dict[str, Any]], Any] = lambda row: row["model_output"]


CASES = {
    "embed": Case(
        {"task": "embed"},
        lambda text: {"prompt": text},
        lambda text: np.frombuffer(vector_of(text), "<f4").tolist(),
    ),
    "score": Case(
        {"task": "score"},
        lambda text: {"query": "q", "document": text},
        lambda text: score_of(f"q\n{text}"),
    ),
    "classify": Case(
        {"task": "classify"},
        lambda text: {"prompt": text},
        lambda text: "long" if score_of(text) > 0 else "short",
    ),
}


def rows_sent(server):
    """Trial requests hold none of the rows' texts."""
    return {text for text in TEXTS if any(text in prompt for prompt in server.prompts)}


@pytest.mark.timeout(0 if PART else 600)
@pytest.mark.parametrize("name", CASES)
def test_a_killed_task_resumes(name, server, tmp_path):
    case = CASES[name]
    own = case.options(tmp_path, server) if callable(case.options) else case.options
    source = write_jsonl(tmp_path / "in.jsonl", map(case.row, TEXTS))
    job = {"input_source": source, "model_name": MODEL, "endpoint": server.url, "max_in_flight": IN_FLIGHT}

    def crash(label, point):
        """Only the writes of answers count as points, so each kill comes while the job sends."""
        kept = tmp_path / f"kept-{label}"
        options = job | {"output_table": tmp_path / f"{label}.jsonl", "checkpoint_path": kept} | own
        server.requests.clear()
        return options, *run_with_fault(options, (f"{kept}/v1/answers",), point)

    points = [15]
    if PART:
        points = range(1, crash("whole", None)[2] + 1)[INDEX - 1 :: PARTS]
    for point in points:
        options, succeeded, _ = crash(point, point)
        assert PART or not succeeded
        sent = rows_sent(server)
        server.requests.clear()

        report = run_job(**options)

        answers = map(case.read, read_jsonl(options["output_table"]))
        assert sorted(answers) == sorted(map(case.answer, TEXTS)), point
        assert len(sent & rows_sent(server)) <= IN_FLIGHT + REPLIES_A_FLUSH, point
        assert PART or 0 < report["reused_rows"] < len(TEXTS)
