"""Runs a local batch job to its end: on a thread of the caller's process, or in a process of its own."""

import gc
import logging
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from beam_llm.core import errors
from beam_llm.core.progress import CANCEL_FILE

if TYPE_CHECKING:
    from beam_llm.job.submit import Submission

SPILL_FOLDER = "spill"
# Long enough for the checkpoint's next flush, if the runner is stuck in a user's code.
_UNWIND_SECS = 6
_POLL_SECS = 0.1
_GC_THRESHOLD = 400_000
_gc_thresholds: list[tuple[int, int, int]] = []
_gc_lock = threading.Lock()
_LOGGER = logging.getLogger("beam_llm")


def execute(submission: "Submission", folder: Path) -> None:
    """Returns when the job's report is written. Beam's local runner blocks, so it gets a thread."""
    from beam_llm.engine.client import engine_for
    from beam_llm.job.commit import fail

    context, failures = submission.job.commit, []

    def run() -> None:
        try:
            submission.submit()
        except BaseException as error:
            _LOGGER.info("The pipeline failed", exc_info=True)
            failures.append(error)
        release_engine()  # It may have started only after a cancellation.

    with ExitStack() as stack:
        stack.enter_context(_logging_to(folder / "log"))
        stack.enter_context(fewer_collections())
        stack.callback(context.monitor.close)
        (folder / SPILL_FOLDER).mkdir()
        release_engine = engine_for(submission.job.workload.tasks[0].engine).acquire()
        (runner := threading.Thread(target=run, daemon=True)).start()
        while runner.is_alive() and not (folder / CANCEL_FILE).exists():
            runner.join(_POLL_SECS)
        is_cancelled = (folder / CANCEL_FILE).exists()
        release_engine()
        runner.join(_UNWIND_SECS)
        shutil.rmtree(
            folder / SPILL_FOLDER, ignore_errors=True
        )  # On a full disk, this makes room for the report.
        with context.monitor.commit_lock():
            if not (folder / "report.json").exists():
                fail(context, None if is_cancelled else original_error(failures[0]))


def main(folder: str) -> None:
    """The program of a job's own process. The job comes pickled on standard input."""

    def cancel(*_: object) -> None:
        Path(folder, CANCEL_FILE).touch()

    def cancel_with_launcher() -> None:
        os.read(sys.stdin.fileno(), 1)
        cancel()

    signal.signal(signal.SIGTERM, cancel)
    _LOGGER.setLevel(logging.INFO)
    # Loaded while the launcher makes its checks.
    import cloudpickle
    import psutil

    import beam_llm.job.pipeline  # noqa: F401

    try:
        submission, is_detached = cloudpickle.load(sys.stdin.buffer)
    except EOFError:  # The launcher was killed during its checks.
        return
    if not is_detached:
        threading.Thread(target=cancel_with_launcher, daemon=True).start()
    try:
        execute(submission, Path(folder))
    except Exception:
        logging.exception("The job could not be ended in order")
    finally:
        for worker in psutil.Process().children(recursive=True):  # Those of multi_processing.
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(worker.pid) == os.getpid():
                    worker.kill()
        os._exit(0)  # The runner's threads may never end.


def original_error(error: BaseException) -> BaseException:
    """Our own error, which Beam may have wrapped or, from another process, turned into text."""
    ours, cause = None, error
    while cause is not None:
        ours = cause if isinstance(cause, errors.BeamLLMError) else ours
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)  # type: ignore[assignment]
    for kind in (errors.ConfigurationError, errors.EngineError, errors.JobError):
        _, found, message = str(error).rpartition(f"{kind.__module__}.{kind.__name__}: ")
        if ours is None and found:
            ours = kind(message.partition("[while running")[0].strip())
    return ours or error


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """The default prints a traceback for each record that a full disk refuses."""


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """While the root logger has a handler, Beam adds none that would print to the caller's terminal."""
    handler = _QuietFileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def fewer_collections() -> Iterator[None]:
    """By default, much of the time goes to walking the rows in flight, and all that Beam imports."""
    with _gc_lock:
        _gc_thresholds.append(gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        with _gc_lock:  # Jobs may overlap, so the last to end restores what the first found.
            if not gc.get_freeze_count():  # Moves all to the oldest generation without walking it.
                gc.freeze()
                gc.unfreeze()
            gc.set_threshold(*_gc_thresholds.pop())
