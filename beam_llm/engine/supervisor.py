"""The process that owns one model's servers on a machine. It runs as a script, on the standard library.

It shares a folder with its clients:

- `lease`: every client holds a shared lock on it. When none does, the servers are stopped. The
  kernel drops a killed client's lock, so that needs no goodbye.
- `alive`: locked for as long as the supervisor runs.
- `state.json`: each replica's URL once it is ready, or the failure.
- `restart-TOKEN`: asks to replace the server of that token. However many ask, it happens once.

Its settings come on standard input, since the engine's environment may hold secrets.
"""

import ctypes
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

_POLL_SECS = 0.1
_GRACE_SECS = 6
_FAILURE_KEPT_SECS = 60
_LOG_BYTES_KEPT = 100_000
_PR_SET_CHILD_SUBREAPER = 36


class Server:
    """One `vllm serve` and everything that it starts, as a process group."""

    def __init__(self, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.token = uuid.uuid4().hex
        self.ready = False
        self.started = self.ready_since = time.monotonic()
        self.log = log
        with log.open("ab") as output:
            self._log_start = output.tell()
            self.process = subprocess.Popen(
                [*arguments, "--port", str(port)],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        # If this process is itself killed, the pipe closes and the shell takes the group with it.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=self.process.pid
        )

    def is_healthy(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self.url}/health", timeout=0.5).close()
        except OSError:
            return False
        return True

    def log_tail(self) -> str:
        with self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - _LOG_BYTES_KEPT))
            return log.read().decode(errors="replace")

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._guard.communicate()
        with suppress(ChildProcessError):  # Their memory is free only once the orphans are gone too.
            while True:
                os.waitpid(-self.process.pid, 0)


class Supervisor:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._settings = settings
        self._restarts = 0
        self._failed_starts = [0 for _ in settings["environments"]]
        self._failure: dict[str, str] | None = None
        self._published = ""
        self._servers: list[Server] = []

    def run(self) -> None:
        with (self._folder / "lease").open("a") as lease:
            try:
                for index in range(len(self._failed_starts)):
                    (self._folder / f"vllm-{index}.log").write_bytes(b"")
                    self._servers.append(self._start(index))
                while self._failure is None and _is_held(lease):
                    for index in range(len(self._servers)):
                        self._failure = self._failure or self._check_replica(index)
                    self._publish()
                    time.sleep(_POLL_SECS)
                self._stop()
                # Late threads should hear of the failure, and not start the engine again.
                deadline = time.monotonic() + _FAILURE_KEPT_SECS
                while time.monotonic() < deadline and _is_held(lease):
                    time.sleep(_POLL_SECS)
            finally:
                self._stop()
                (self._folder / "state.json").unlink(missing_ok=True)

    def _start(self, index: int) -> Server:
        environment = self._settings["environments"][index]
        return Server(self._settings["arguments"], environment, self._folder / f"vllm-{index}.log")

    def _check_replica(self, index: int) -> dict[str, str] | None:
        """Restarts the replica if it needs that. Gives the failure if it cannot go on."""
        server = self._servers[index]
        request = self._folder / f"restart-{server.token}"
        if server.process.poll() is None and not request.exists():
            if not server.ready and server.is_healthy():
                server.ready, server.ready_since = True, time.monotonic()
            limit = self._settings["startup_timeout_secs"]
            if not server.ready and time.monotonic() - server.started > limit:
                return _failure(server, f"vLLM was not ready after {limit:g} s. Raise startup_timeout_secs.")
            return None
        if server.ready:
            if time.monotonic() - server.ready_since >= self._settings["healthy_secs"]:
                self._restarts = 0  # Crashes that are far apart are no crash loop.
            self._restarts += 1
            if self._restarts > self._settings["max_restarts"]:
                what = f"vLLM crashed or hung {self._restarts} times, which is over max_engine_restarts."
                return _failure(server, what, stage="serving")
            self._failed_starts[index] = 0
        else:
            self._failed_starts[index] += 1
            if self._failed_starts[index] > 1 or re.search(self._settings["hopeless"], server.log_tail()):
                return _failure(server, f"vLLM failed to start (exit status {server.process.returncode}).")
        server.kill()
        request.unlink(missing_ok=True)
        self._servers[index] = self._start(index)
        return None

    def _publish(self) -> None:
        replicas = [{"url": s.url, "token": s.token} if s.ready else None for s in self._servers]
        state = json.dumps({"replicas": replicas, "restarts": self._restarts, "failure": self._failure})
        if state != self._published:
            (self._folder / "state.new").write_text(state)
            (self._folder / "state.new").replace(self._folder / "state.json")
            self._published = state

    def _stop(self) -> None:
        """Asks first, so that vLLM can remove its shared memory."""
        serving = [server.process for server in self._servers if server.ready]
        for process in serving:
            process.terminate()
        deadline = time.monotonic() + _GRACE_SECS
        while time.monotonic() < deadline and any(process.poll() is None for process in serving):
            time.sleep(_POLL_SECS / 4)
        while self._servers:
            self._servers.pop().kill()


def _failure(server: Server, what: str, stage: str = "starting") -> dict[str, str]:
    return {"what": what, "stage": stage, "log": server.log_tail(), "log_file": str(server.log)}


def _is_held(lease: Any) -> bool:
    """If no client holds the lease, takes it, so that a newcomer waits until the servers are gone."""
    try:
        fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    Supervisor(Path(sys.argv[1]), json.load(sys.stdin)).run()
