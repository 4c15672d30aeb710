"""An engine that outlives its clients: who uses it, who replaces it, and when it ends."""

import os
import time

import pytest

from beam_llm import ConfigurationError
from beam_llm.cli.main import main
from beam_llm.engine.warm import running_engines
from tests.engine.sending import engine, outcomes
from tests.support.engines import wait_until

pytestmark = pytest.mark.usefixtures("own_engines")


def use(managed, flags=None, **options):
    sender = engine(**managed.options(flags, **options))
    try:
        assert outcomes(sender, ["a"]) == ["ok"]
    finally:
        sender.close()


def say(capsys, verb):
    assert main(["engine", verb]) == 0
    return capsys.readouterr().out


def let_pass(secs):
    [running] = running_engines()
    os.utime(running.path / "keep", (time.time() - secs,) * 2)
    return running


def test_it_is_used_again_until_its_idle_time_is_up(managed, capsys):
    use(managed, keep_engine_secs=6000)
    assert f"{managed.model}: idle, stops in 100 minutes\n  http://127.0.0.1:" in say(capsys, "status")

    running = let_pass(3000)
    use(managed)
    assert 0 < running.kept_secs <= 3000, "a client that asks for no time neither adds nor takes any"
    use(managed, keep_engine_secs=6000)
    assert running.kept_secs > 3000 and len(managed.starts) == 1

    let_pass(6000)
    wait_until(lambda: not running.is_running)
    assert managed.survivors() == []
    assert say(capsys, "status") == say(capsys, "stop") == "No engine is running.\n"


def test_time_in_use_is_not_idle_and_a_busy_engine_is_neither_replaced_nor_stopped(managed, capsys):
    busy = engine(**managed.options(keep_engine_secs=6000))
    assert outcomes(busy, ["a"]) == ["ok"]
    running = let_pass(6000)
    wait_until(lambda: running.kept_secs > 3000)

    use(managed, dtype="float16")
    assert "in use" in say(capsys, "status")
    assert "stops when the job that uses it ends" in say(capsys, "stop")
    assert outcomes(busy, ["b"]) == ["ok"] and managed.survivors() == managed.starts[0]["pids"]

    busy.close()
    assert managed.survivors() == []


def test_other_settings_replace_an_idle_engine(managed, monkeypatch, capsys):
    use(managed, keep_engine_secs=6000)
    use(managed, keep_engine_secs=6000, dtype="float16")
    assert managed.survivors() == managed.starts[1]["pids"]

    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    use(managed, keep_engine_secs=6000, dtype="float16")
    assert managed.survivors() == managed.starts[2]["pids"]

    assert say(capsys, "stop") == f"{managed.model}: stopped\n"
    assert managed.survivors() == []


def test_an_engine_that_failed_is_not_kept(managed):
    with pytest.raises(ConfigurationError, match="max_model_len"):
        use(managed, {"fault": "context"}, keep_engine_secs=6000)

    assert running_engines() == []
