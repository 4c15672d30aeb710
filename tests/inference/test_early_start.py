"""An engine starts before the step that sends, but only if it will have work."""

import threading

import apache_beam as beam
import pytest

from beam_llm import JobError
from beam_llm.engine.client import Engine
from beam_llm.inference import early_start, send, shuffle
from tests.engine.sending import engine
from tests.models.folders import REPO, WEIGHTS
from tests.support.engines import wait_until
from tests.support.hub import Hub
from tests.support.jobs import run_job, write_jsonl
from tests.support.pipelines import local_pipeline


@pytest.fixture
def job(managed, tmp_path):
    def run(rows, **options):
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        return run_job(source, tmp_path / "out.jsonl", max_error_rate=1, **managed.options(**options))

    return run


@pytest.fixture
def starts(monkeypatch):
    """Has an entry for each time that an engine was asked to start early."""
    asked, start = [], Engine.start
    monkeypatch.setattr(Engine, "start", lambda self: asked.append(self) or start(self))
    return asked


def hold(monkeypatch, owner, name, condition):
    """Makes a step wait for `condition`."""
    step = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: wait_until(condition, 60) and step(*given))


def test_it_starts_before_the_shuffle_serves_the_job_and_ends_with_it(job, managed, monkeypatch):
    hold(monkeypatch, shuffle, "plan_ranges", lambda: managed.starts)

    assert job(["a", "b"])["error_rows"] == 0
    assert (len(managed.starts), managed.survivors()) == (1, [])


def test_with_a_checkpoint_it_starts_only_once_a_request_is_missing(
    job, managed, starts, tmp_path, monkeypatch
):
    options = {"checkpoint_path": tmp_path / "kept", "table_operation": "overwrite"}
    job(["a", "b"], **options)
    starts.clear()
    assert job(["b"], **options)["reused_rows"] == 1
    assert starts == []

    hold(monkeypatch, send, "Sender", lambda: len(managed.starts) == 2)
    assert job(["a", "c"], **options)["reused_rows"] == 1


@pytest.mark.parametrize(
    ("rows", "options"),
    [([], {}), ([{"prompt": None}], {}), ([{"id": 1, "prompt": "a"}] * 2, {"pk_column": "id"})],
)
def test_it_does_not_start_for_no_rows_or_only_errors(job, managed, starts, rows, options):
    assert job(rows, **options)["error_rows"] == len(rows)
    assert (starts, managed.starts) == ([], [])


def test_a_job_that_fails_during_the_download_starts_no_engine_afterwards(
    job, managed, monkeypatch, tmp_path
):
    with Hub() as hub:
        hub.add(REPO, managed.model)
        hub.use(monkeypatch, tmp_path)
        hub.faults[WEIGHTS] = ["stall"]
        monkeypatch.setattr(shuffle, "plan_ranges", lambda *_: hub.stalled.wait(60) / 0)
        with pytest.raises(JobError, match="division by zero"):
            job(["a"], model_name=REPO)
        hub.release.set()
        wait_until(lambda: all(thread.name != "beam-llm-start" for thread in threading.enumerate()))

    assert managed.starts == []


@pytest.mark.parametrize("found", [[], [True]])
def test_a_signal_reaches_every_worker_only_if_a_request_was_read(managed, monkeypatch, found):
    reached = []
    monkeypatch.setattr(early_start, "start_engine", reached.append)
    monkeypatch.setattr(early_start, "_HOLD_SECS", 0)
    with local_pipeline(workers=3) as pipeline:
        _ = pipeline | beam.Create(found) | early_start.StartEngines(engine(**managed.options()).spec)

    assert len(reached) == 3 * len(found)
