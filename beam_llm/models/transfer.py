"""What the stores' client libraries lack: one deadline, a check of every file, and progress in bytes."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from beam_llm.core import progress
from beam_llm.core.errors import BeamLLMError, EngineError
from beam_llm.models.base import ModelFile, ModelStore, describe_error
from beam_llm.models.checksums import is_intact

_LOG = logging.getLogger(__name__)
_T = TypeVar("_T")

RETRY_PAUSES_SECS: Sequence[float] = (0.5, 1, 2, 4, 8, 16, 30)
_REPORT_SECS = 0.25


def run_each(
    task: Callable[[ModelFile], _T],
    files: Sequence[ModelFile],
    workers: int,
    deadline: float,
    report: Callable[[], None],
) -> Iterator[tuple[ModelFile, _T]]:
    """Runs `task` on threads, and yields each file with its result. Calls `report` on this thread meanwhile.

    Raises a task's error, or `TimeoutError` at `deadline`, without waiting for the running tasks.
    """
    pool = ThreadPoolExecutor(workers)
    try:
        pending = {pool.submit(task, file): file for file in files}
        while pending:
            if time.monotonic() >= deadline:
                raise TimeoutError
            for future in wait(pending, _REPORT_SECS, FIRST_COMPLETED).done:
                yield pending.pop(future), future.result()
            report()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def download(
    store: ModelStore,
    files: Sequence[ModelFile],
    folder: Path,
    scratch: Path,
    workers: int,
    deadline: float,
    on_bytes: Callable[[int], None],
) -> None:
    """Each file moves from `scratch` into `folder` once it is verified. Delete `scratch` afterwards."""
    total, done, stopped = sum(file.size for file in files), 0, threading.Event()

    def fetch(file: ModelFile) -> Path:
        connections = max(1, round(workers * file.size / max(total, 1)))
        return _fetch(partial(store.save, connections=connections), file, scratch, RETRY_PAUSES_SECS, stopped)

    def report() -> None:
        on_bytes(min(done + _bytes_written(scratch), total))

    try:
        for file, path in run_each(fetch, files, workers, deadline, report):
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(folder / file.name)
            done += file.size
    finally:
        stopped.set()


def launch_pauses() -> Sequence[float]:
    """Fewer retries than a worker makes, since the user is waiting."""
    return RETRY_PAUSES_SECS[:3]


def read_small(store: ModelStore, file: ModelFile, nearby: Sequence[Path] = ()) -> bytes:
    """The verified contents of a file such as `config.json`."""
    for path in (*(folder / file.name for folder in nearby), *store.on_disk(file)):
        if is_intact(path, file):
            return path.read_bytes()
    with tempfile.TemporaryDirectory(prefix="beam-llm-") as scratch:
        return _fetch(store.save, file, Path(scratch), launch_pauses(), threading.Event()).read_bytes()


def _fetch(
    save: Callable[[ModelFile, Path], None],
    file: ModelFile,
    scratch: Path,
    pauses: Sequence[float],
    stopped: threading.Event,
) -> Path:
    """Downloads and verifies one file. Transient errors are retried, and so is the first corrupt copy."""
    # A unique folder, so that a thread that outlives a timeout cannot write into the next download.
    path = Path(tempfile.mkdtemp(dir=scratch), "data")
    remaining, was_corrupt = list(pauses), False
    while not stopped.is_set():
        try:
            save(file, path)
        except BeamLLMError:
            raise
        except Exception as error:  # Each client has its own types for a failed connection.
            if not remaining or stopped.is_set():
                # The cause is not chained, since its text may hold a signed URL.
                raise EngineError(f"could not download {file.name} ({describe_error(error)})") from None
            _LOG.info("Retrying the download of %s (%s)", file.name, describe_error(error))
            stopped.wait(remaining.pop(0))
            continue
        if is_intact(path, file):
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
            return path
        if was_corrupt:
            raise EngineError(f"the download of {file.name} is corrupt: its size or checksum is wrong.")
        path.unlink()
        progress.warn(f"The download of {file.name} is corrupt, and is discarded.")
        was_corrupt = True
    raise EngineError(f"the download of {file.name} was cancelled")


def _bytes_written(folder: Path) -> int:
    """Counts disk blocks, since a file that arrives in slices has holes."""
    count = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                stat = os.stat(os.path.join(parent, name))
                count += min(stat.st_size, stat.st_blocks * 512)
    return count
