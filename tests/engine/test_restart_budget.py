import pytest

from beam_llm import JobError
from beam_llm.engine import managed as managed_servers
from tests.engine.sending import numbered
from tests.support.jobs import run_job


def test_crashes_add_up_unless_a_long_time_of_serving_lies_between_them(managed, tmp_path, monkeypatch):
    def run(stem):
        # The engine crashes on every sixth request.
        options = managed.options({"fault": "crash-always"}, max_engine_restarts=1, max_in_flight=1)
        return run_job([{"prompt": text} for text in numbered(12, stem)], tmp_path / "out.jsonl", **options)

    with pytest.raises(JobError, match="max_engine_restarts"):
        run("soon")
    assert len(managed.starts) == 2

    monkeypatch.setattr(managed_servers, "_HEALTHY_SECS", 0, raising=False)
    assert run("late").items() >= {"rows": 12, "error_rows": 0}.items()
    assert len(managed.starts) == 2 + 3
