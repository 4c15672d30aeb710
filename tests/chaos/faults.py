"""Runs a job in a process of its own, and stops it at its nth storage call.

Python's calls are seen by an audit hook. delta-rs has its own client, which gets a proxy to the emulator.
"""

import argparse
import errno
import http.client
import itertools
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from apache_beam.transforms import userstate

import beam_llm
from beam_llm.batching import ranges
from beam_llm.inference import checkpoint_writer

REPLIES_A_FLUSH = 4

_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = (
    "beam_llm.",
    "apache_beam.",
    "google.cloud.",
    "deltalake",
    "pandas",
    "pyarrow",
    "uvloop",
    __name__,
)
_FILE_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
_METHODS = (b"GET ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"HEAD ")


def run_with_fault(options, folders, point=None, how="kill"):
    """Whether the caller saw the job succeed, and how many storage calls it made."""
    _FORKS.set_forkserver_preload([name for name in sys.modules if name.startswith(_PRELOADED)])
    calls = _FORKS.Value("i", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Proxy) as proxy:
        key = json.loads(os.environ["GOOGLE_SERVICE_ACCOUNT_KEY"])
        key["gcs_base_url"] = f"http://127.0.0.1:{proxy.server_port}"
        environment = {**os.environ, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key)}
        job = _FORKS.Process(target=_job, args=(options, environment, folders, calls, point, how))
        proxy.is_stopped = lambda: _is_stopped(calls, point, how, job.pid)
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        job.start()
        job.join()
        proxy.shutdown()
    return job.exitcode == 0, calls.get_obj().value


def _is_stopped(calls, point, how, pid):
    with calls.get_lock():
        calls.value += 1
        is_due = calls.value == point
    if is_due and how == "kill":
        os.kill(pid, signal.SIGKILL)
    return is_due


def _job(options, environment, folders, calls, point, how):
    os.environ.update(environment)
    emulators = {urlsplit(os.environ[f"{name}_EMULATOR_HOST"]).port for name in ("STORAGE", "BIGQUERY")}

    def is_storage_call(event, arguments):
        if event == "http.client.send":
            return (
                arguments[0].port in emulators
                and isinstance(arguments[1], bytes)
                and arguments[1].startswith(_METHODS)
            )
        if event in _FILE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            path = str(arguments[0])
            # A relative name is that of a file in a folder that is being removed.
            return path.startswith(folders) or (
                event in ("os.remove", "os.rmdir") and not os.path.isabs(path)
            )
        return False

    def audit(event, arguments):
        if is_storage_call(event, arguments) and _is_stopped(calls, point, how, os.getpid()):
            raise OSError(errno.EIO, "injected")

    logging.disable()
    speed_up_beam()
    _scale_down()
    sys.addaudithook(audit)
    try:
        beam_llm.run_inference(**options)
    except Exception:
        os._exit(1)
    os._exit(0)


def speed_up_beam():
    """Beam spends half of a tiny job on parsing flags and inspecting DoFns, the same ones every time."""
    argparse._ = str
    argparse.ArgumentParser._get_formatter = lambda _, one=argparse.HelpFormatter(""): one  # noqa: B008
    find, found = userstate.get_dofn_specs, {}
    userstate.get_dofn_specs = lambda fn: found.get(type(fn)) or found.setdefault(type(fn), find(fn))


def _scale_down():
    """Gives a job of a few rows what a large one has: several ranges and parts, flushes, and a merge."""
    ranges.RANGE_ROWS, checkpoint_writer.FILES_A_MERGE = 6, 3
    add, replies = checkpoint_writer.CheckpointWriter.add, itertools.count(1)

    def add_and_flush(writer, *reply):  # By count and not by the clock, so that every run makes these calls.
        add(writer, *reply)
        if next(replies) % REPLIES_A_FLUSH == 0:
            writer._flush()

    checkpoint_writer.CheckpointWriter.add = add_and_flush


class _Proxy(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        # A stopped call still takes effect, and only its reply is lost.
        is_stopped = self.server.is_stopped()
        emulator = http.client.HTTPConnection(urlsplit(os.environ["STORAGE_EMULATOR_HOST"]).netloc)
        emulator.request(self.command, self.path, body, dict(self.headers))
        reply = emulator.getresponse()
        data = reply.read()
        if is_stopped:
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
