"""Counts a job's Cloud Storage requests on the emulator, at two sizes. Exits with 1 if a target is missed.

The larger job has ten times the rows, input files and bundles, as it would on Dataflow.
"""

import http.client
import io
import json
import math
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq

import beam_llm
from beam_llm.batching.ranges import RANGE_ROWS
from beam_llm.core import storage
from beam_llm.job import commit
from benchmarks.overhead import instant_server
from tests.support import google

ROWS_A_FILE, FILES = 2_000, (4, 40)
OUTPUTS = {"one file": "{}/out.jsonl", "shards": "{}/out-*.parquet", "Delta": "delta:{}/out"}
PHASES = ("launch", "commit", "clean-up")
# The projection's worst case: every range is a bundle, and stages a file.
FLEET_ROWS, FLEET_INPUT_FILES = 100_000_000, 1_000
FLEET_FILES = math.ceil(FLEET_ROWS / RANGE_ROWS)
_QUIET_SECS = 0.25


class Counting(ThreadingHTTPServer):
    """A proxy that holds replies until no more requests come. Each such round is one request in series."""

    request_queue_size = 512

    def __init__(self, emulator):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.emulator, self.phase = emulator, None
        self.requests, self.input_bytes = 0, 0
        self.rounds = {phase: [] for phase in PHASES}
        self.lock, self._round, self._last = threading.Lock(), None, 0.0

    def hold(self, kind):
        with self.lock:
            self.requests += self.phase is not None
            if self.phase not in PHASES:
                return
            if self._round is None:
                self._round = threading.Event()
                self.rounds[self.phase].append(kind)
            own, self._last = self._round, time.monotonic()
        while not own.wait(_QUIET_SECS / 5):
            with self.lock:
                if self._round is own and time.monotonic() - self._last > _QUIET_SECS:
                    self._round = None
                    own.set()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        kind = _kind(self.command, urlsplit(self.path).path)
        self.server.hold(kind)
        emulator = http.client.HTTPConnection(self.server.emulator)
        emulator.request(self.command, self.path, body, dict(self.headers))
        data = (reply := emulator.getresponse()).read()
        if kind == "input" and "alt=media" not in self.path:  # Its download link must lead back here.
            data = data.replace(self.server.emulator.encode(), self.headers["Host"].encode())
        with self.server.lock:
            self.server.input_bytes += len(data) if kind == "input" and "alt=media" in self.path else 0
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, len(data) if name == "Content-Length" and data else value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


def _kind(method, path):
    if path.startswith("/batch/"):
        return "batch"
    if path.endswith("/compose"):
        return "compose"
    if method == "GET" and path.endswith("/o"):
        return "list"
    return "input" if "input-" in path else "single"


@contextmanager
def _counting():
    """Sends this process's requests through a proxy, and tells it which phase the job is in."""
    with Counting(urlsplit(os.environ["STORAGE_EMULATOR_HOST"]).netloc) as proxy, ExitStack() as stack:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(proxy.shutdown)
        url = f"http://127.0.0.1:{proxy.server_port}"
        key = json.dumps(json.loads(os.environ["GOOGLE_SERVICE_ACCOUNT_KEY"]) | {"gcs_base_url": url})
        stack.enter_context(
            mock.patch.dict(os.environ, STORAGE_EMULATOR_HOST=url, GOOGLE_SERVICE_ACCOUNT_KEY=key)
        )
        starts = {"rows": (beam.Pipeline, "run"), "commit": (commit, "_gate")}
        for phase, (owner, name) in {**starts, "clean-up": (commit, "_conclude")}.items():
            stack.enter_context(mock.patch.object(owner, name, _starting(proxy, phase, getattr(owner, name))))
        proxy.phase = "launch"
        yield proxy


def _starting(proxy, phase, function):
    def start(*arguments, **more):
        proxy.phase = phase
        return function(*arguments, **more)

    return start


def _write_input(folder, files):
    source, size = random.Random(0), 0
    for number in range(files):
        prompts = [source.randbytes(250).hex() for _ in range(ROWS_A_FILE)]
        pq.write_table(pa.table({"prompt": prompts}), data := io.BytesIO(), row_group_size=ROWS_A_FILE // 2)
        storage.write(f"{folder}/input-{number:03}.parquet", data.getvalue())
        size += data.tell()
    return size


def measure(root):
    """By output and number of input files, the proxy's counts. `root` is an empty folder on the emulator."""
    found = {}
    with instant_server() as url:
        for files in FILES:
            size = _write_input(source := f"{root}/{files}/in", files)
            for name, output in OUTPUTS.items():
                here = f"{root}/{files}/{name.replace(' ', '-')}"
                options = {"temp_location": f"{here}/temp", "direct_num_workers": files}
                with _counting() as proxy:
                    run = beam_llm.run_inference(
                        source, "stand-in", output.format(here), endpoint=url, pipeline_options=options
                    )
                assert run.get_result()["rows"] == files * ROWS_A_FILE
                found[name, files] = {"all": proxy.requests, "read": proxy.input_bytes / size, **proxy.rounds}
    return found


def project(rounds):
    """The larger job's rounds, each repeated as often as its kind would need for the fleet's files."""
    needs = {
        "single": 1,
        "input": math.ceil(FLEET_INPUT_FILES / 256),  # Footers are read 256 at once.
        "batch": math.ceil(FLEET_FILES / 100 / 32),
        "compose": math.ceil(FLEET_FILES / 32 / 32),
        "list": 3 + math.ceil(FLEET_FILES / 1000 / 32),  # Three levels of splitting, then the pages.
    }
    return sum(needs[kind] * count for kind, count in Counter(rounds).items())


def misses(found):
    for name in OUTPUTS:
        small, large = (found[name, files] for files in FILES)
        yield from (f"{name}: {phase}" for phase in PHASES if len(large[phase]) > 2 * len(small[phase]))
        if not all(0.99 <= each["read"] <= 1.2 for each in (small, large)):
            yield f"{name}: input read"


def show(found):
    rows = " → ".join(f"{files * ROWS_A_FILE:,}" for files in FILES)
    print(f"Requests for {rows} rows (projected to {FLEET_ROWS:,})\n")
    print(
        f"| Output | {' | '.join(f'In series: {phase}' for phase in PHASES)} | All | Input read ÷ its size |"
    )
    print("|---" * 6 + "|")
    for name in OUTPUTS:
        small, large = (found[name, files] for files in FILES)
        cells = [f"{len(small[p])} → {len(large[p])} ({project(large[p])})" for p in PHASES]
        a_row = (large["all"] - small["all"]) / ((FILES[1] - FILES[0]) * ROWS_A_FILE)
        cells.append(f"{small['all']} → {large['all']} ({round(a_row * FLEET_ROWS, -4):,.0f})")
        print(f"| {name} | {' | '.join(cells)} | {small['read']:.2f} → {large['read']:.2f} |")


def main():
    google.pytest_configure(None)
    with tempfile.TemporaryDirectory() as folder, google.gcs_running(Path(folder)):
        os.environ["BEAM_LLM_HOME"] = folder
        show(found := measure(f"gs://{google.BUCKET}/requests"))
    if missed := list(misses(found)):
        print(f"\nMissed: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
