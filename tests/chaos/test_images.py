"""An image job that is killed resumes. Without CHAOS_PART, it is killed at one point."""

import pytest

from tests.chaos.faults import REPLIES_A_FLUSH, run_with_fault
from tests.chaos.test_crashes import IN_FLIGHT, INDEX, PART, PARTS
from tests.support.images import answer_with_colours, described, square
from tests.support.jobs import read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL

COLOURS = ("red", "blue", "green", "yellow")


@pytest.mark.timeout(0 if PART else 600)
def test_an_image_job_survives_a_kill(server, tmp_path, home, gcs):
    server.intercept = answer_with_colours
    for colour in COLOURS:
        (tmp_path / colour).write_bytes(square(colour))
    table = [{"image": colour, "prompt": f"q{number}"} for number in range(6) for colour in COLOURS]
    answers = sorted(f"{row['image']} {row['prompt']}" for row in table)
    options = {"input_source": write_jsonl(tmp_path / "in.jsonl", table), "model_name": MODEL}
    options |= {"endpoint": server.url, "max_in_flight": IN_FLIGHT}
    options |= {"image_columns": "image", "image_root": tmp_path}

    def job(name):
        (tmp_path / name).mkdir()
        return options | {"output_table": tmp_path / name / "out.jsonl"}

    folders = (str(tmp_path), f"{home}/checkpoints")
    succeeded, calls = run_with_fault(job("whole"), folders)
    assert succeeded
    for point in range(1, calls + 1)[INDEX - 1 :: PARTS] if PART else [calls // 3]:
        server.requests.clear()
        succeeded, _ = run_with_fault(killed := job(str(point)), folders, point)
        sent = set(described(server))
        server.requests.clear()
        if not succeeded:
            run_job(**killed)
        paid = described(server)

        rows = read_jsonl(killed["output_table"])
        assert sorted(row["model_output"] for row in rows) == answers, point
        assert all(row["model_output"].startswith(row["image"]) for row in rows), point
        assert len(sent.intersection(paid)) <= IN_FLIGHT + REPLIES_A_FLUSH, point
        assert PART or 0 < len(paid) < len(table), "the kill must come while rows are being answered"
