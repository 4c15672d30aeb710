"""Jobs with adapters, and jobs on a batch file, are killed at a storage call and then run again."""

import itertools
import uuid

import pytest

from tests.chaos.faults import REPLIES_A_FLUSH, run_with_fault
from tests.chaos.test_crashes import IN_FLIGHT, INDEX, PART, PARTS
from tests.support.batch_files import BATCH, line, read_results, text_of
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, prompt_text

ADAPTERS = {"legal": "legal-v1", "medical": "medical-v2"}
ASKED = list(itertools.product([*ADAPTERS, MODEL], "abcdef"))
ANSWERS = {f"{name} {text}": f"{ADAPTERS.get(name, MODEL)} says {text}" for name, text in ASKED}


@pytest.mark.timeout(0 if PART else 600)
@pytest.mark.parametrize("kind", ["adapter column", "batch file"])
def test_each_row_has_its_own_answer_once_after_a_kill(kind, server, tmp_path, home):
    server.adapters = {name: f"/adapters/{name}" for name in ADAPTERS.values()}
    server.intercept = lambda body, request: {"content": f"{body['model']} says {prompt_text(body)}"}
    if kind == "batch file":
        rows, job = [line(f"{name} {text}", text, model=name) for name, text in ASKED], dict(BATCH)
    else:
        rows, job = [{"by": name, "prompt": text} for name, text in ASKED], {"adapter_column": "by"}
    job |= {"input_source": write_jsonl(tmp_path / "in.jsonl", rows), "table_operation": "append"}
    job |= {"model_name": MODEL, "adapters": ADAPTERS, "endpoint": server.url, "max_in_flight": IN_FLIGHT}

    def kill_and_resume(point):
        """How many requests each of the two runs sent, and the first one's storage calls."""
        server.requests.clear()
        job["output_table"] = output = tmp_path / f"{uuid.uuid4().hex}.jsonl"
        succeeded, calls = run_with_fault(job, (str(tmp_path), f"{home}/checkpoints"), point)
        before = len(server.requests)
        if not succeeded:
            run_job(**job)
        if kind == "batch file":
            found = [(name, text_of(result)) for name, result in read_results(output).items()]
        else:
            found = [(f"{row['by']} {row['prompt']}", row["model_output"]) for row in read_jsonl(output)]
        assert sorted(found) == sorted(ANSWERS.items()), point
        assert len(server.requests) <= len(ASKED) + IN_FLIGHT + REPLIES_A_FLUSH, point
        return before, calls

    _, calls = kill_and_resume(None)
    if PART:
        for point in range(1, calls + 1)[INDEX - 1 :: PARTS]:
            kill_and_resume(point)
    else:
        sent, _ = kill_and_resume(calls // 2)
        assert sent > IN_FLIGHT + REPLIES_A_FLUSH, "so the second run had to reuse answers"
