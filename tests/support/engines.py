"""Fixtures for the stand-in server, and a home of their own for every test."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from beam_llm.core.paths import cache_home
from beam_llm.engine import client, replica
from beam_llm.engine.warm import running_engines
from tests.models.folders import write_model
from tests.support import stand_in
from tests.support.google_site.google_pins import NOWHERE

USERS_HOME = cache_home()
USERS_VLLM = os.environ.get("BEAM_LLM_VLLM")


def pytest_configure(config):
    for name in ("BEAM_LLM_API_KEY", "OPENAI_API_KEY", "BEAM_LLM_VLLM", "HF_TOKEN"):
        os.environ.pop(name, None)
    os.environ["HF_ENDPOINT"] = f"http://{NOWHERE}"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Where the test's checkpoints, runs and models go. Engines that it started here end with it."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BEAM_LLM_HOME", str(folder))
    monkeypatch.setattr(replica, "FIRST_BACKOFF_SECS", 0.005)
    yield folder
    close_engines()


def close_engines():
    while client._engines:
        client._engines.popitem()[1].close()


@pytest.fixture
def server():
    with stand_in.StandIn() as running:
        yield running


class Managed:
    """The stand-in as a `vllm` program, with a model folder and a record of every start."""

    def __init__(self, folder):
        self.program = folder / "bin" / "vllm"
        self.program.parent.mkdir(parents=True)
        self.program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I "{stand_in.__file__}" "$@"\n')
        self.program.chmod(0o755)
        self.model = str(write_model(folder / "model"))
        self._journal = folder / "journal"
        self._journal.touch()

    def options(self, flags=None, **more):
        return {
            "model_name": self.model,
            "vllm_executable": str(self.program),
            "vllm_server_kwargs": flags,
            **more,
            "env_vars": {"STAND_IN_JOURNAL": str(self._journal), **more.get("env_vars", {})},
        }

    @property
    def starts(self):
        return [json.loads(line) for line in Path(self._journal).read_text().splitlines()]

    def survivors(self):
        return [pid for start in self.starts for pid in start["pids"] if is_running(pid)]


@pytest.fixture
def managed(tmp_path):
    return Managed(tmp_path / "managed")


@pytest.fixture
def own_engines(tmp_path_factory, monkeypatch):
    """The test sees, replaces and stops no engine but its own, and leaves none warm."""
    folder = str(tmp_path_factory.mktemp("engines"))
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)
    yield
    close_engines()
    for engine in running_engines():
        engine.stop()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, secs=120):
    """Gives the condition's value once it has one. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + secs
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
