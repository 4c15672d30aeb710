"""Keeps Google's libraries on loopback, and starts their emulators.

The addresses are fixed before any test runs, and child processes inherit them. Until a fixture
starts its emulator, an address refuses connections.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from tests.support.google_site import google_pins
from tests.support.ports import listens

PROJECT = "test-project"
PROJECT_NUMBER = "1234"
BUCKET = "test-bucket"

_reserved = {}


def _reserve(name):
    """An address that no other process can take, and on which nothing listens yet."""
    _reserved[name] = holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


def pytest_configure(config):
    gcs = f"http://{_reserve('gcs')}"
    site = str(Path(google_pins.__file__).parent)
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "GCLOUD_", "CLOUDSDK_")) or name == "SERVICE_ACCOUNT":
            del os.environ[name]
    os.environ.update(
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST=google_pins.NOWHERE,
        GCE_METADATA_ROOT=google_pins.NOWHERE,
        GCE_METADATA_IP=google_pins.NOWHERE,
        GOOGLE_CLOUD_PROJECT=PROJECT,
        STORAGE_EMULATOR_HOST=gcs,
        BIGQUERY_EMULATOR_HOST=f"http://{_reserve('bigquery')}",
        # delta-rs has a client of its own, which takes an emulator as an account with no key.
        GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(
            {"gcs_base_url": gcs, "disable_oauth": True}
            | dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
        ),
        GOOGLE_ALLOW_HTTP="true",
        BEAM_LLM_TEST_BIGQUERY_GRPC=_reserve("bigquery_grpc"),
        BEAM_LLM_TEST_PROJECT_NUMBER=PROJECT_NUMBER,
        BEAM_LLM_TEST_PREFIX=sys.prefix,
        PYTHONPATH=os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
    )
    google_pins.install()


def pytest_unconfigure(config):
    for holder in _reserved.values():
        holder.close()


@contextlib.contextmanager
def _emulator(module, addresses, folder):
    ports = [_reserved[name].getsockname()[1] for name in addresses]
    for name in addresses:
        _reserved[name].close()
    log = folder / f"{module}.log"
    command = [sys.executable, "-m", f"tests.support.{module}", str(folder), *map(str, ports)]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=output, stderr=output
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 180
            while not all(map(listens, ports)):
                if process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{module} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def gcs_running(folder):
    with _emulator("gcs_emulator", ["gcs"], folder):
        from google.cloud import storage

        storage.Client(PROJECT).create_bucket(BUCKET)
        yield


@pytest.fixture(scope="session")
def gcs_emulator(tmp_path_factory):
    """The folder in which the running emulator keeps its objects and its log."""
    with gcs_running(folder := tmp_path_factory.mktemp("google")):
        yield folder


@pytest.fixture(scope="session")
def bigquery_emulator(gcs_emulator):
    with _emulator("bigquery_emulator", ["bigquery", "bigquery_grpc"], gcs_emulator):
        yield


@pytest.fixture
def gcs(gcs_emulator):
    """A `gs://bucket/prefix` that holds nothing yet."""
    return f"gs://{BUCKET}/{uuid.uuid4().hex[:12]}"


class BigQuery(NamedTuple):
    project: str
    dataset: str
    client: Any

    def location(self, table):
        """The table's name as a user gives it to us."""
        return f"{self.project}:{self.dataset}.{table}"

    def table_id(self, table):
        """The table's name as Google's client takes it."""
        return f"{self.project}.{self.dataset}.{table}"

    def rows(self, table):
        return [dict(row) for row in self.client.list_rows(self.table_id(table))]


@pytest.fixture
def bigquery(bigquery_emulator):
    """An empty dataset, and Google's own client."""
    from google.cloud.bigquery import Client

    with Client(PROJECT) as client:
        dataset = client.create_dataset(f"dataset_{uuid.uuid4().hex[:12]}")
        yield BigQuery(PROJECT, dataset.dataset_id, client)
