"""The process that owns one model's servers on a machine. It runs as a script, on the standard library.

It shares a folder with its clients:

- `lease`: every client holds a shared lock on it. When none does, the servers are stopped. The
  kernel drops a killed client's lock, so that needs no goodbye.
- `keep`: seconds for which the servers stay all the same, counted from the file's time of change. The
  supervisor renews that time while a client holds a shared lock on it. Emptying it ends the wait.
- `about.json`: the model, and a digest of the servers' command. Only clients use it.
- `alive`: locked for as long as the supervisor runs.
- `state.json`: each replica's URL once it is ready, or its failure.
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
_MAX_DOUBLINGS = 3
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


class Replica:
    """Keeps one server running. Once it has given up, it tries again after ever longer pauses."""

    def __init__(self, folder: Path, settings: dict[str, Any], index: int) -> None:
        self._folder, self._settings, self._index = folder, settings, index
        self._log = folder / f"vllm-{index}.log"
        self._log.write_bytes(b"")
        self._restarts = self._failed_starts = self._pauses = 0
        self._next_start = 0.0
        self.server: Server | None = None
        self.failure: dict[str, str] | None = None
        """Why it last gave up, until it is ready again."""

    def check(self) -> None:
        settings, server, now = self._settings, self.server, time.monotonic()
        if server is None:
            if now >= self._next_start:
                self.server = Server(settings["arguments"], settings["environments"][self._index], self._log)
        elif server.process.poll() is not None or (self._folder / f"restart-{server.token}").exists():
            self._end(server, self._why_give_up(server))
        elif not server.ready:
            if server.is_healthy():
                server.ready, server.ready_since = True, now
                self.failure, self._failed_starts = None, 0
            elif now - server.started > (limit := settings["startup_timeout_secs"]):
                self._end(server, f"vLLM was not ready after {limit:g} s. Raise startup_timeout_secs.")

    def _why_give_up(self, server: Server) -> str | None:
        """Counts the server's end. None if another should start at once."""
        if server.ready:
            if time.monotonic() - server.ready_since >= self._settings["healthy_secs"]:
                self._restarts = self._pauses = 0  # Crashes that are far apart are no crash loop.
            self._restarts += 1
            if self._restarts > self._settings["max_restarts"]:
                return f"vLLM crashed or hung {self._restarts} times, which is over max_engine_restarts."
        else:
            self._failed_starts += 1
            if self._failed_starts > 1 or re.search(self._settings["hopeless"], server.log_tail()):
                return f"vLLM failed to start (exit status {server.process.returncode})."
        return None

    def _end(self, server: Server, failure: str | None) -> None:
        server.kill()
        self.server = None
        (self._folder / f"restart-{server.token}").unlink(missing_ok=True)
        if failure:
            self.failure = {
                "what": failure,
                "stage": "serving" if server.ready else "starting",
                "token": server.token,
                "log": server.log_tail(),
                "log_file": str(server.log),
            }
            pause = self._settings["pause_secs"] * 2 ** min(self._pauses, _MAX_DOUBLINGS)
            self._next_start = time.monotonic() + pause
            self._pauses += 1


def supervise(folder: Path, settings: dict[str, Any]) -> None:
    replicas = [Replica(folder, settings, index) for index in range(len(settings["environments"]))]
    published = None
    with (folder / "lease").open("a") as lease, (folder / "keep").open("a") as keep:
        try:
            while _is_kept(folder, keep) or _is_held(lease):
                for replica in replicas:
                    replica.check()
                if all(replica.failure for replica in replicas):
                    keep.truncate(0)
                servers = [replica.server for replica in replicas]
                state = {
                    "replicas": [
                        {"url": s.url, "token": s.token} if s and s.ready else None for s in servers
                    ],
                    "failures": [replica.failure for replica in replicas],
                }
                if state != published:
                    (folder / "state.new").write_text(json.dumps(published := state))
                    (folder / "state.new").replace(folder / "state.json")
                time.sleep(_POLL_SECS)
        finally:
            keep.truncate(0)
            _stop([replica.server for replica in replicas if replica.server])
            (folder / "state.json").unlink(missing_ok=True)


def kept_secs(folder: Path) -> float:
    """How much longer the servers stay if no client uses them."""
    with suppress(FileNotFoundError):
        if secs := (folder / "keep").read_text():
            return max((folder / "keep").stat().st_mtime + float(secs) - time.time(), 0.0)
    return 0.0


def _is_kept(folder: Path, keep: Any) -> bool:
    if _is_held(keep):
        os.utime(keep.fileno())
    fcntl.flock(keep, fcntl.LOCK_UN)
    return kept_secs(folder) > 0


def _stop(servers: list[Server]) -> None:
    """Asks first, so that vLLM can remove its shared memory."""
    serving = [server.process for server in servers if server.ready]
    for process in serving:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECS
    while time.monotonic() < deadline and any(process.poll() is None for process in serving):
        time.sleep(_POLL_SECS / 4)
    for server in servers:
        server.kill()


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
    supervise(Path(sys.argv[1]), json.load(sys.stdin))
