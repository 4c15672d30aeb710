"""Whichever storage call a job is stopped at, the next command leaves every row there exactly once.

CHAOS_PART=i/n runs the ith of n parts of all the points. Without it, a seeded sample runs.
"""

import itertools
import json
import os
import random
import signal
import threading
import uuid

import pytest

import beam_llm
from beam_llm.core import storage
from tests.chaos.faults import REPLIES_A_FLUSH, run_with_fault, speed_up_beam
from tests.support.engines import wait_until
from tests.support.jobs import read_delta, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import MODEL, answer_to

PART = os.environ.get("CHAOS_PART")
INDEX, PARTS = map(int, (PART or "1/10").split("/"))
OLD, CRASHED, NEW = ["old"], [*"abcdefghijk", "b"], ["b", "new"]
IN_FLIGHT = 2
OUTPUTS = {
    "file": "{here}/out.jsonl",
    "shards": "{here}/out-*.jsonl",
    "file in a bucket": "{bucket}/out.jsonl",
    "shards in a bucket": "{bucket}/out-*.jsonl",
    "delta": "delta:{here}/out",
    "delta in a bucket": "delta:{bucket}/out",
    "bigquery": None,
}


class Scene:
    """An output with an old row, and a job that is about to write to it."""

    crashed = CRASHED

    def __init__(self, kind, operation, server, tmp_path, gcs, bigquery, like=None):
        name = f"t{uuid.uuid4().hex[:8]}"
        (here := tmp_path / name).mkdir()
        self._server, self._input, self._table = server, here / "in.jsonl", (bigquery, name)
        self.output = (OUTPUTS[kind] or bigquery.location(name)).format(here=here, bucket=f"{gcs}/{name}")
        cloud = {"temp_location": f"{gcs}/{name}-temp"} if "bucket" in kind or kind == "bigquery" else {}
        self.options = {"input_source": self._input, "output_table": self.output, "model_name": MODEL}
        self.options |= {"endpoint": server.url, "table_operation": operation, "max_in_flight": IN_FLIGHT}
        self.options["pipeline_options"] = {"direct_num_workers": 2, **cloud}
        self._folder = f"{gcs}/{name}" if "bucket" in kind else str(here)
        if like is None:
            self.fill()
        elif bigquery:
            bigquery.client.copy_table(bigquery.table_id(like._table[1]), bigquery.table_id(name)).result()
        else:
            for file in storage.files_under(like._folder):
                storage.write(self._folder + file.path.removeprefix(like._folder), storage.read(file.path))
        write_jsonl(self._input, self.crashed)
        server.requests.clear()

    def fill(self):
        self.run(OLD)

    def run(self, prompts=None):
        """The prompts that it paid for."""
        if prompts:
            write_jsonl(self._input, prompts)
        self._server.requests.clear()
        one_worker = self.options["pipeline_options"] | {"direct_num_workers": 1}
        run_job(**self.options | {"pipeline_options": one_worker})
        return self._server.prompts

    def rows(self):
        if self.output.startswith("delta:"):
            return read_delta(self.output.removeprefix("delta:"))
        if self.output.endswith(".jsonl"):
            return [
                json.loads(line)
                for file in storage.match(self.output)
                for line in storage.read(file.path).splitlines()
            ]
        return self._table[0].rows(self._table[1])

    def prompts(self):
        rows = self.rows()
        assert all(row["model_output"] == answer_to(row["prompt"]) for row in rows)
        return sorted(row["prompt"] for row in rows)


def choose_points(calls, seed):
    points, chance = list(itertools.product(range(1, calls + 1), ["kill", "error"])), random.Random(seed)
    if PART:
        return chance.sample(points, len(points))[INDEX - 1 :: PARTS]
    return chance.sample(points[len(points) // 2 :], 1)  # The commit and the clean-up come last.


@pytest.mark.timeout(0 if PART else 600)
@pytest.mark.parametrize("operation", ["append", "overwrite"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_row_is_there_once_after_a_crash(kind, operation, server, tmp_path, home, gcs, request):
    bigquery = request.getfixturevalue("bigquery") if kind == "bigquery" else None
    folders, kept = (str(tmp_path), f"{home}/checkpoints"), OLD if operation == "append" else []

    if PART:  # It cannot be undone, so not among other tests.
        speed_up_beam()
    first = Scene(kind, operation, server, tmp_path, gcs, bigquery)

    def scene():
        return Scene(kind, operation, server, tmp_path, gcs, bigquery, like=first)

    succeeded, calls = run_with_fault(scene().options, folders)
    assert succeeded and calls > 10
    points = choose_points(calls, f"{kind} {operation}")
    done, most_paid_twice = sorted(kept + CRASHED), 0

    def crash(point):
        succeeded, _ = run_with_fault((crashed := scene()).options, folders, *point)
        had_committed = crashed.prompts() == done
        assert had_committed or not succeeded, point
        return crashed, succeeded, had_committed

    for point in points:
        crashed, succeeded, had_committed = crash(point)
        if not succeeded:
            sent, paid = set(server.prompts), crashed.run()
            assert crashed.prompts() == done, point
            assert not (had_committed and paid), point
            most_paid_twice = max(most_paid_twice, len(sent.intersection(paid)))
            assert most_paid_twice <= IN_FLIGHT + REPLIES_A_FLUSH, point
            crashed, _, had_committed = crash(point)
        crashed.run(NEW)
        assert crashed.prompts() == sorted((done if had_committed and kept else kept) + NEW), point
    print(f"\n{kind}, {operation}: {len(points)} of {2 * calls} points, at most {most_paid_twice} paid twice")


@pytest.mark.parametrize("seed", range(10)[INDEX - 1 :: PARTS])
def test_engines_that_are_killed_cost_no_row(managed, tmp_path, seed):
    def kill_engines():
        chance = random.Random(seed)
        for life in range(2):
            wait_until(lambda: len(managed.starts) > life)  # noqa: B023
            wait_until(lambda: list(tmp_path.glob(f"answered-{200 * life + 50}")))  # noqa: B023
            threading.Event().wait(chance.random() / 10)
            os.kill(managed.starts[life]["pids"][0], signal.SIGKILL)

    def note_progress(row, chunks):
        text = "".join(chunk.text for chunk in chunks)
        (tmp_path / f"answered-{len(list(tmp_path.glob('answered-*')))}").touch()
        return text

    prompts = [f"row {index}" for index in range(500)]
    (killer := threading.Thread(target=kill_engines, daemon=True)).start()
    options = managed.options(
        max_in_flight=8,
        max_new_tokens=2,
        output_formatter=beam_llm.output_formatter(stream=True)(note_progress),
    )
    run_job(write_jsonl(tmp_path / "in.jsonl", prompts), tmp_path / "out.jsonl", **options)
    killer.join()

    rows = read_jsonl(tmp_path / "out.jsonl")
    assert sorted((row["prompt"], row["model_output"]) for row in rows) == [
        (p, "t1 t2 ") for p in sorted(prompts)
    ]
    assert len(managed.starts) == 3
