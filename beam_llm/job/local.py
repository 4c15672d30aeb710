"""A local batch job. It runs on a thread of the caller's process, or if it must outlive that, in its own.

All that is known of a run is in its folder, so any process can follow it or cancel it.
"""

import fcntl
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

from beam_llm.core import progress, storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.locks import is_locked
from beam_llm.core.paths import cache_home
from beam_llm.job.execute import SPILL_FOLDER, execute, fewer_collections
from beam_llm.job.handle import InferenceRun
from beam_llm.job.resume import trash_folder
from beam_llm.job.spec import JobSpec

PREFIX = "local-"
_KEPT_SECS = 14 * 24 * 3600
_CANCEL_SECS = 60
_FULL_DISK_BYTES = 1 << 16
# The child imports what this process would, and not whatever lies in the working folder.
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from beam_llm.job.execute import main; main(sys.argv[1])"


@fewer_collections()
def launch_local(spec: JobSpec, beam_options: Mapping[str, Any], detach: bool) -> "LocalRun":
    """Unless it is detached, the job ends with this process."""
    _forget_old_runs()
    run = LocalRun(f"{PREFIX}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    with _explaining_disk_errors():
        storage.make_private_folder(_runs())
        run.folder.mkdir(mode=0o700)
        fcntl.flock(alive := (run.folder / "alive").open("a"), fcntl.LOCK_EX)
        (run.folder / "log").touch()
    try:
        # Beam's worker processes can only be ended together with the process that started them.
        if detach or beam_options.get("direct_running_mode") == "multi_processing":
            run._spawn(alive)
        from beam_llm.job.beam_options import local_options
        from beam_llm.job.submit import Submission

        report = str(run.folder / "report.json")
        run._start(
            Submission.prepare(spec, local_options(beam_options), report, str(run.folder)), alive, detach
        )
    except BaseException:
        run._abandon()
        alive.close()
        raise
    return run


class LocalRun(InferenceRun):
    _polling_interval = 0.05

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.folder = _runs() / job_id
        self.url = (self.folder / "log").as_uri()
        self.config = {}
        self._launch: dict[str, Any] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._error: OSError | None = None

    @classmethod
    def attach(cls, job_id: str) -> Self:
        run = cls(Path(job_id).name)
        try:
            run._launch = json.loads((run.folder / "launch.json").read_text())
        except FileNotFoundError:
            raise ConfigurationError(f'there is no job "{job_id}" in {_runs()}.') from None
        run.config = run._launch["config"]
        return run

    @property
    def status(self) -> str:
        if is_locked(self.folder / "alive"):
            return "RUNNING"
        if process := self._process:
            from beam_llm.engine.managed import wait_for_stop

            self._process = None
            process.wait()
            with suppress(BrokenPipeError):
                process.stdin.close()  # type: ignore[union-attr]
            wait_for_stop(self._launch["server_key"])  # In case the child was killed.
        return str(self.report()["status"])

    def progress(self) -> progress.Progress:
        return progress.read(self.folder)

    def report(self) -> dict[str, Any]:
        if is_locked(self.folder / "alive"):
            return {"status": "RUNNING", "job_id": self.job_id}
        with suppress(FileNotFoundError):
            return {**json.loads((self.folder / "report.json").read_text()), "job_id": self.job_id}
        if self._error or shutil.disk_usage(self.folder).free < _FULL_DISK_BYTES:
            error = _disk_message(self._error or "the disk is full")
            return {"status": "FAILED", "error": error, "job_id": self.job_id}
        tail = "\n".join((self.folder / "log").read_text(errors="replace").splitlines()[-10:])
        error = "The job's process was killed, perhaps for want of memory. Run it again to resume."
        # A job in its caller's process ends with that, which counts as a cancellation.
        status = "FAILED" if self._launch.get("has_own_process", True) else "CANCELLED"
        return {"status": status, "error": f"{error}\n{tail}".strip(), "job_id": self.job_id}

    def cancel(self) -> None:
        if self.is_complete():
            return
        (self.folder / progress.CANCEL_FILE).touch()
        for is_last_resort in (False, True):
            if is_last_resort and not self.is_complete() and self._launch.get("has_own_process", True):
                with suppress(ProcessLookupError):
                    os.kill(self._launch["pid"], signal.SIGKILL)
            deadline = time.monotonic() + _CANCEL_SECS
            while not self.is_complete() and time.monotonic() < deadline:
                self._pause(self._polling_interval)

    def _pause(self, secs: float) -> None:
        if self._thread:
            self._thread.join(secs)
        else:
            time.sleep(secs)

    def _spawn(self, alive: IO[str]) -> None:
        """Starts the job's process, which loads Beam while the caller makes its checks."""
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, self.folder, *(path or os.getcwd() for path in sys.path)],
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[alive.fileno()],
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which then cancels in order.
            )

    def _start(self, submission: Any, alive: IO[str], detach: bool) -> None:
        def run() -> None:
            with alive:
                try:
                    execute(submission, self.folder)
                except OSError as error:  # Not even the report could be written.
                    self._error = error

        self.config, self._job = submission.config, submission.job
        self._launch = {
            "pid": self._process.pid if self._process else os.getpid(),
            "has_own_process": self._process is not None,
            "server_key": submission.job.workload.tasks[0].engine.server_key,
            "config": self.config,
        }
        with _explaining_disk_errors():
            storage.write(str(self.folder / "launch.json"), json.dumps(self._launch).encode())
        if self._process is None:
            self._thread = threading.Thread(target=run, daemon=True)
            self._thread.start()
            return
        import cloudpickle

        alive.close()
        submission.job.commit.monitor.close()
        assert self._process.stdin
        with suppress(BrokenPipeError):  # The report then says that it died.
            self._process.stdin.write(cloudpickle.dumps((submission, detach)))
            self._process.stdin.flush()
            if detach:
                self._process.stdin.close()

    def _abandon(self) -> None:
        """Forgets a job that was never started."""
        if self._process:
            self._process.kill()
            self._process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


def _disk_message(cause: object) -> str:
    return (
        f"cannot write in {_runs()} ({cause}). Free some space on that disk, or set BEAM_LLM_HOME to a "
        "folder on another, and run the job again."
    )


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(_disk_message(error)) from None


def _runs() -> Path:
    return cache_home() / "runs"


def _forget_old_runs() -> None:
    for folder in trash_folder().glob("*"):
        shutil.rmtree(folder, ignore_errors=True)
    for log in _runs().glob(f"{PREFIX}*/log"):
        with suppress(OSError):
            if not is_locked(log.with_name("alive")):
                is_old = time.time() - log.stat().st_mtime > _KEPT_SECS
                shutil.rmtree(log.parent if is_old else log.with_name(SPILL_FOLDER))
