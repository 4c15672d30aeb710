"""The benchmark's choice of cells and its report. Its runs are too slow for a test."""

import argparse

import pytest

from benchmarks import report
from benchmarks.cells import chosen_cells


def cells(**given):
    defaults = {"workloads": None, "arms": None, "full": False, "xquad": None, "input": None}
    return list(chosen_cells(argparse.Namespace(**defaults | given)))


def run(workload, arm, seconds, computed=1000, **more):
    figures = {"rows": 4000, "seconds": seconds, "computed": computed, "floor": 1000, **more}
    return {"workload": workload, "arm": arm, **figures}


def test_slow_cells_run_only_when_asked_for():
    assert ("rag", "ray") not in cells()
    assert ("rag", "ray") in cells(full=True)
    assert cells(workloads=["rag"], arms=["ray"]) == [("rag", "ray")]
    assert cells(workloads=["rag-20k"]) == [("rag-20k", "ours"), ("rag-20k", "daft")]


def test_workloads_that_need_a_file_run_only_with_it():
    added = set(cells(xquad="xquad.jsonl")) - set(cells())
    assert {workload for workload, _ in added} == {"xquad", "prompts"}


@pytest.mark.parametrize(
    ("ray_seconds", "status", "line"), [(90, 0, "2.00 | ≥ 1.5 |"), (50, 1, "1.25 | ≥ 1.5, missed")]
)
def test_speed_is_judged_against_the_fastest_peer_but_not_the_limit(
    ray_seconds, status, line, tmp_path, capsys
):
    seconds = {"ours": 40, "sorted": 38, "generate": 80, "ray": ray_seconds}
    assert report.show([run("rag", *each) for each in seconds.items()], tmp_path / "chart.png") == status
    printed = capsys.readouterr().out
    assert f"| speed ÷ the fastest peer, rag | {line}" in printed
    assert "| rag | 4,000 | 40.0 s, 1.00 | 80.0 s, 1.00 |" in printed
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_run_fails_the_benchmark(tmp_path, capsys):
    runs = [run("rag", "ours", 40), {"workload": "rag", "arm": "ray", "error": "It stopped."}]
    assert report.show(runs, tmp_path / "chart.png") == 1
    assert "Failed: ray on rag" in capsys.readouterr().out
