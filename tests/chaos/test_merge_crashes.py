"""A merge or a retry that is stopped at any storage call changes all of its rows or none, and pays once."""

import itertools

import pytest

from tests.chaos.faults import REPLIES_A_FLUSH, run_with_fault, speed_up_beam
from tests.chaos.test_crashes import IN_FLIGHT, OUTPUTS, PART, Scene, choose_points
from tests.support.stand_in import answer_to, error, prompt_text

KINDS = [kind for kind in OUTPUTS if "shards" not in kind]
CASES = list(itertools.product(KINDS, ["merge", "retry"]))
STORED = [{"id": key, "prompt": f"{'fails' if key % 2 else 'row'} {key}"} for key in range(20)]


class MergeScene(Scene):
    """The output has good rows and error rows, from an append. So a merge also adds a column."""

    def __init__(self, kind, operation, *fixtures, like=None):
        self._changes = {"retry_errors": True} if operation == "retry" else {"table_operation": "merge"}
        self.crashed = STORED
        if operation == "merge":
            self.crashed = [{"id": key, "prompt": f"new {key}"} for key in range(14, 26)]
        super().__init__(kind, "append", *fixtures, like=like)
        self.options |= {"pk_column": "id", **self._changes}

    def fill(self):
        self.options |= {"pk_column": "id", "max_error_rate": 1}
        self._server.intercept = lambda body, _: error(400, "no") if "fails" in prompt_text(body) else None
        self.run(STORED)
        self._server.intercept = lambda *_: None

    def answers(self):
        return sorted((row["id"], row["model_output"] or "") for row in self.rows())


@pytest.mark.timeout(0 if PART else 600)
@pytest.mark.parametrize(("kind", "operation"), CASES if PART else [("delta", "merge")])
def test_all_rows_change_or_none_after_a_crash(kind, operation, server, tmp_path, home, gcs, request):
    bigquery = request.getfixturevalue("bigquery") if kind == "bigquery" else None
    folders, fixtures = (str(tmp_path), f"{home}/checkpoints"), (server, tmp_path, gcs, bigquery)
    if PART:  # It cannot be undone, so not among other tests.
        speed_up_beam()
    first = MergeScene(kind, operation, *fixtures)
    before = first.answers()
    done = sorted((dict(before) | {row["id"]: answer_to(row["prompt"]) for row in first.crashed}).items())

    whole = MergeScene(kind, operation, *fixtures, like=first)
    succeeded, calls = run_with_fault(whole.options, folders)
    assert succeeded and whole.answers() == done != before
    points = choose_points(calls, f"{kind} {operation}")

    for point in points:
        scene = MergeScene(kind, operation, *fixtures, like=first)
        succeeded, _ = run_with_fault(scene.options, folders, *point)
        had_committed = scene.answers() == done
        assert had_committed or (scene.answers() == before and not succeeded), point
        sent, paid = set(server.prompts), scene.run()
        assert scene.answers() == done, point
        assert not (had_committed and paid), point
        assert len(sent.intersection(paid)) <= IN_FLIGHT + REPLIES_A_FLUSH, point
    print(f"\n{kind}, {operation}: {len(points)} of {2 * calls} points")
