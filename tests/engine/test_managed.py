"""A managed engine's life: one start, its failures, restarts, and its end."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from beam_llm import ConfigurationError, EngineError
from beam_llm.engine import command, hardware, replica
from beam_llm.engine import managed as managed_servers
from tests.engine.sending import engine, numbered, outcomes
from tests.models.folders import REPO, WEIGHT_BYTES, WEIGHTS
from tests.support.engines import wait_until
from tests.support.hub import Hub

CLIENT = """
import json, sys
from tests.engine.sending import engine, outcomes
print(outcomes(engine(**json.loads(sys.argv[1])), ["a"])[0], flush=True)
sys.stdin.read()
"""


def client_process(options):
    command = [sys.executable, "-c", CLIENT, json.dumps(options)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def from_threads(sender, threads=4, each=15):
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(lambda thread: outcomes(sender, numbered(each, f"t{thread}-")), range(threads))
    return [outcome for result in results for outcome in result]


def test_it_starts_at_the_first_request_and_ends_with_its_children(managed):
    sender = engine(**managed.options(env_vars={"GREETING": "hello"}))
    assert outcomes(sender, []) == []
    assert managed.starts == []

    assert set(from_threads(sender)) == {"ok"}
    (start,) = managed.starts
    assert start["environment"]["GREETING"] == "hello"
    assert start["environment"]["HF_HUB_OFFLINE"] == "1"
    assert start["arguments"][:4] == ["serve", managed.model, "--host", "127.0.0.1"]
    assert len(managed.survivors()) == 2

    sender.close()
    assert managed.survivors() == []


def test_four_processes_cause_one_download_and_one_server(managed, monkeypatch, tmp_path):
    with Hub() as hub:
        hub.add(REPO, managed.model)
        hub.use(monkeypatch, tmp_path)
        clients = [client_process(managed.options(model_name=REPO)) for _ in range(4)]
        assert [client.stdout.readline() for client in clients] == ["ok\n"] * 4

    assert hub.sent[WEIGHTS] == WEIGHT_BYTES
    assert len(managed.starts) == 1
    for client in clients:
        assert managed.survivors(), "it lives as long as any process needs it"
        client.communicate()
    assert managed.survivors() == []


@pytest.mark.parametrize("victims", ["owner", "owner and supervisor"])
def test_sigkill_leaves_no_engine_process(managed, victims):
    with client_process(managed.options()) as owner:
        assert owner.stdout.readline() == "ok\n"
        (supervisor,) = psutil.Process(owner.pid).children()
        if victims != "owner":
            os.kill(supervisor.pid, signal.SIGKILL)
        owner.kill()

    assert wait_until(lambda: not managed.survivors(), 15)


def test_each_replica_gets_its_own_gpus(managed, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda _: [hardware.Gpu(str(index)) for index in range(4)])

    assert set(outcomes(engine(**managed.options(tensor_parallel_size=2)), numbered(40))) == {"ok"}
    assert sorted(start["environment"]["CUDA_VISIBLE_DEVICES"] for start in managed.starts) == ["0,1", "2,3"]


@pytest.mark.parametrize(
    ("flags", "logged", "cure"),
    [
        ({"fault": "memory"}, "CUDA out of memory", "tensor_parallel_size"),
        ({"fault": "context"}, "estimated maximum model length", "Lower max_model_len"),
        ({"fault": "driver"}, "found version 12020", "VLLM_ENABLE_CUDA_COMPATIBILITY"),
        ({"fault": "shm"}, "160 MiB required", "--shm-size"),
        ({"no-such-flag": None}, "--no-such-flag", "vllm_server_kwargs"),
    ],
)
def test_a_hopeless_start_shows_the_log_and_the_cure_and_is_not_retried(managed, flags, logged, cure):
    with pytest.raises(ConfigurationError, match=f"(?s){logged}.*{cure}"):
        from_threads(engine(**managed.options(flags)))

    assert len(managed.starts) == 1
    assert wait_until(lambda: not managed.survivors())


def test_a_start_that_fails_for_an_unknown_reason_is_tried_once_more(managed):
    with pytest.raises(EngineError, match="frame 39"):
        outcomes(engine(**managed.options({"fault": "strange"})), ["a"])

    assert len(managed.starts) == 2


def test_start_up_has_its_own_time_out(managed):
    with pytest.raises(EngineError, match="startup_timeout_secs"):
        outcomes(engine(**managed.options({"fault": "never-ready"}, startup_timeout_secs=0.5)), ["a"])


@pytest.mark.parametrize(("fault", "more"), [("crash-once", {}), ("hang-once", {"request_timeout_secs": 6})])
def test_a_crash_or_a_hang_causes_one_restart_and_costs_no_row(managed, fault, more):
    assert from_threads(engine(**managed.options({"fault": fault}, **more))) == ["ok"] * 60
    assert len(managed.starts) == 2
    assert managed.survivors() == managed.starts[1]["pids"]


def test_a_hang_that_requests_notice_first_causes_one_restart_too(managed, monkeypatch):
    monkeypatch.setattr(replica, "_MIN_PROBE_SECS", 0)

    assert outcomes(engine(**managed.options({"fault": "hang-once"})), numbered(20), timeout=2) == ["ok"] * 20
    assert len(managed.starts) == 2


def test_options_that_do_not_shape_the_server_share_one(managed):
    for more in ({}, {"max_engine_restarts": 2, "startup_timeout_secs": 99, "tensor_parallel_size": 1}):
        assert outcomes(engine(**managed.options(**more)), ["a"]) == ["ok"]

    assert len(managed.starts) == 1


def test_an_engine_that_keeps_crashing_fails_the_job(managed):
    with pytest.raises(EngineError, match="max_engine_restarts"):
        from_threads(engine(**managed.options({"fault": "crash-always"}, max_engine_restarts=1)))

    assert len(managed.starts) == 2


def test_a_request_that_kills_the_engine_is_found_and_the_rest_succeed(managed):
    prompts = [*numbered(5, "before"), "!CRASH", *numbered(5, "after")]

    results = outcomes(engine(**managed.options({"delay": 0.1})), prompts)

    assert results == [*["ok"] * 5, "engine_crashed", *["ok"] * 5]


@pytest.mark.parametrize("fault", ["memory", "crash-always"])
def test_one_bad_replica_leaves_the_work_to_the_others(managed, monkeypatch, caplog, fault):
    monkeypatch.setattr(hardware, "gpus", lambda _: [hardware.Gpu("0"), hardware.Gpu("1")])
    sender = engine(**managed.options({"fault": fault, "bad-gpu": 0}, max_engine_restarts=0, max_in_flight=3))
    state = sender.servers._folder / "state.json"

    def has_given_up():
        assert outcomes(sender, numbered(40)) == ["ok"] * 40
        return json.loads(state.read_text())["failures"][0]

    wait_until(has_given_up)
    assert outcomes(sender, numbered(40)) == ["ok"] * 40
    assert "Replica 0" in caplog.text and len(managed.starts) == 2


def test_a_retry_after_a_failure_waits_for_the_next_start(managed, monkeypatch):
    monkeypatch.setattr(managed_servers, "_PAUSE_SECS", 1)
    monkeypatch.setattr(managed_servers, "_REPORT_SECS", 0)
    sender = engine(**managed.options({"fault": "bad-at-first"}))

    with pytest.raises(EngineError, match="failed to start"):
        outcomes(sender, ["a"])
    assert outcomes(sender, ["a"]) == ["ok"]
    assert len(managed.starts) == 3


def test_a_retry_after_a_wrong_configuration_fails_at_once(managed, monkeypatch):
    monkeypatch.setattr(managed_servers, "_REPORT_SECS", 0)
    sender = engine(**managed.options({"fault": "context"}))

    for _ in range(2):
        with pytest.raises(ConfigurationError, match="Lower max_model_len"):
            outcomes(sender, ["a"])
    assert len(managed.starts) == 1


def test_too_little_shared_memory_is_refused_before_the_download(managed, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "gpus", lambda _: [hardware.Gpu("0"), hardware.Gpu("1")])
    monkeypatch.setattr(command, "free_shared_memory", lambda: 64 * 2**20)
    with Hub() as hub:
        hub.add(REPO, managed.model)
        hub.use(monkeypatch, tmp_path)
        with pytest.raises(ConfigurationError, match=r"/dev/shm has 64 MiB free.*--shm-size.*Dataflow"):
            outcomes(engine(**managed.options(model_name=REPO, tensor_parallel_size=2)), ["a"])
        assert not hub.sent[WEIGHTS]

        assert engine(**managed.options(model_name=REPO)).servers.count == 2, "one GPU each needs none"
