"""Moves files from a source into a folder: in parallel, in slices, in bounded memory, verified."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from beam_llm.core import progress
from beam_llm.core.errors import BeamLLMError, EngineError
from beam_llm.models.base import ModelFile, ModelStore, SlicedStore, WholeFileSource, describe_error
from beam_llm.models.checksums import is_intact

_LOG = logging.getLogger(__name__)

THREAD_NAME = "model-transfer"
MIN_SLICE_BYTES = 32 << 20
# The pauses between attempts. They start anew whenever an attempt brings bytes.
RETRY_PAUSES_SECS: Sequence[float] = (0.5, 1, 2, 4, 8, 16, 30)
_REPORT_SECS = 0.25


class Workers:
    """Threads that run tasks until one fails or the deadline passes, while the caller reports progress."""

    def __init__(self, count: int, deadline: float, on_bytes: Callable[[int], None]) -> None:
        self.count = count
        self.stopped = threading.Event()
        self._deadline = deadline
        self._on_bytes = on_bytes
        self._bytes = 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        """Counts bytes. It is also where a task learns that its work is no longer wanted."""
        if self.stopped.is_set():
            raise EngineError("the transfer was stopped")
        with self._lock:
            self._bytes += count

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Raises a task's error, or `TimeoutError`, without waiting for reads that hang."""
        pool = ThreadPoolExecutor(self.count, thread_name_prefix=THREAD_NAME)
        try:
            pending = {pool.submit(task) for task in tasks}
            while pending:
                if time.monotonic() >= self._deadline:
                    raise TimeoutError
                done, pending = wait(pending, _REPORT_SECS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                self._on_bytes(self._bytes)
        except BaseException:
            self.stopped.set()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def download(
    source: ModelStore, files: Sequence[ModelFile], folder: Path, scratch: Path, workers: Workers
) -> None:
    """Each file appears in `folder` only once it is whole and verified. A corrupt one gets a second try."""
    for _ in range(2):
        copies = [_Copy(source, file, scratch, workers.stopped, RETRY_PAUSES_SECS) for file in files]
        workers.run([task for copy in copies for task in copy.tasks(folder, workers)])
        files = [copy.file for copy in copies if not copy.delivered]
        if not files:
            return
        workers.advance(-sum(file.size for file in files))
    raise _corrupt(files[0])


def launch_pauses() -> Sequence[float]:
    """Someone is waiting at launch, so it gives up earlier than a worker does."""
    return RETRY_PAUSES_SECS[:3]


def read_small(source: ModelStore, file: ModelFile, nearby: Sequence[Path] = ()) -> bytes:
    """The verified contents of a file such as `config.json`."""
    for path in (*(folder / file.name for folder in nearby), *source.on_disk(file)):
        if is_intact(path, file):
            return path.read_bytes()
    with tempfile.TemporaryDirectory(prefix="beam-llm-") as scratch:
        copy = _Copy(source, file, Path(scratch), threading.Event(), launch_pauses())
        copy.fill(0, file.size, lambda count: None)
        if not is_intact(copy.path, file):
            raise _corrupt(file)
        return copy.path.read_bytes()


def _corrupt(file: ModelFile) -> EngineError:
    return EngineError(f"the download of {file.name} is corrupt: its size or checksum is not the source's.")


class _Copy:
    """One file on its way. Its path is its own, so a thread that outlives a time-out can spoil nothing."""

    def __init__(
        self,
        source: ModelStore,
        file: ModelFile,
        scratch: Path,
        stopped: threading.Event,
        pauses: Sequence[float],
    ) -> None:
        self.file = file
        self.path = Path(tempfile.mkdtemp(dir=scratch)) / "data"
        self.path.touch()
        self.delivered = False
        self._source = source
        self._stopped = stopped
        self._pauses = pauses
        self._lock = threading.Lock()
        self._slices_left = 0

    def tasks(self, folder: Path, workers: Workers) -> list[Callable[[], None]]:
        """At most a slice for each worker, since the Hub's rate limit counts requests."""
        size = self.file.size
        count = min(workers.count, size // MIN_SLICE_BYTES) if isinstance(self._source, SlicedStore) else 1
        self._slices_left = count = max(count, 1)
        return [
            partial(self._run_slice, size * i // count, size * (i + 1) // count, folder, workers)
            for i in range(count)
        ]

    def fill(self, start: int, end: int, advance: Callable[[int], None]) -> None:
        """Copies a range, and goes on from where it was after a failure."""
        position = start

        def write(block: bytes) -> None:
            nonlocal position
            if position + len(block) > end:
                raise EngineError(f"the source sent more of {self.file.name} than was asked for.")
            advance(len(block))
            stream.write(block)
            position += len(block)

        failures = 0
        with self.path.open("r+b") as stream:
            stream.seek(start)
            while position < end:
                before = position
                try:
                    if isinstance(self._source, WholeFileSource):
                        self._source.save(self.file, self.path)
                        advance(end)
                        return
                    assert isinstance(self._source, SlicedStore)
                    self._source.read(self.file, position, end, write)
                    if position < end:
                        raise ConnectionError("the answer ended early")
                except BeamLLMError:
                    raise
                except Exception as error:  # Each client has its own types for a failed connection.
                    failures = 0 if position > before else failures
                    self._pause(failures, describe_error(error))
                    failures += 1

    def _pause(self, failures: int, cause: str) -> None:
        if failures >= len(self._pauses) or self._stopped.is_set():
            # The cause is not chained, since its text may hold a signed URL.
            raise EngineError(f"could not download {self.file.name} ({cause})") from None
        _LOG.info("Retrying the download of %s (%s)", self.file.name, cause)
        if self._stopped.wait(self._pauses[failures]):
            raise EngineError("the transfer was stopped") from None

    def _run_slice(self, start: int, end: int, folder: Path, workers: Workers) -> None:
        self.fill(start, end, workers.advance)
        with self._lock:
            self._slices_left -= 1
            if self._slices_left:
                return
        if not is_intact(self.path, self.file):
            progress.warn(f"The download of {self.file.name} is corrupt, and is discarded.")
            self.path.unlink()
            return
        with self.path.open("rb") as stream:
            os.fsync(stream.fileno())
        if not self._stopped.is_set():
            target = folder / self.file.name
            target.parent.mkdir(parents=True, exist_ok=True)
            self.path.replace(target)
            self.delivered = True
