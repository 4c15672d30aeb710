"""Makes replies durable within seconds of their arrival, and stops the spending when it cannot."""

import threading
import time
from collections import defaultdict, deque

from beam_llm.core import progress
from beam_llm.core.errors import JobError
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import Reply
from beam_llm.inference.checkpoint import Checkpoint, CheckpointEntry, RequestId, to_entry
from beam_llm.tasks.base import Task

FLUSH_SECS = 5.0
PATIENCE_SECS = 60.0
"""How long writes may keep failing before the job does."""


class CheckpointWriter:
    """Queues replies, and every few seconds writes a file for each range that has some."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._checkpoint, self._engine = checkpoint, engine
        self._arrived: deque[tuple[int, Task, RequestId, Reply]] = deque()
        self._queued: dict[tuple[int, Task], list[CheckpointEntry]] = defaultdict(list)
        self._failure: JobError | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_flushing, daemon=True).start()

    def add(self, number: int, task: Task, request: RequestId, reply: Reply) -> None:
        """Does next to nothing, since it runs on the loop that all requests share."""
        self._arrived.append((number, task, request, reply))

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Makes all that is queued durable. Raises `JobError` if it cannot."""
        if not self._closed.is_set():
            self._closed.set()
            # A second try, so that one transient error does not lose answers that are paid for.
            if self._flush() and (failure := self._flush()):
                raise failure

    def _flush(self) -> JobError | None:
        with self._lock:
            for _ in range(len(self._arrived)):
                number, task, request, reply = self._arrived.popleft()
                if entry := to_entry(task, request, reply):
                    self._queued[number, task].append(entry)
            for number, task in list(self._queued):
                try:
                    self._checkpoint.write(number, self._queued[number, task], task.value_type)
                except Exception as error:  # Each file system has errors of its own.
                    return JobError(
                        f"cannot save answers in the checkpoint {self._checkpoint.root} ({error}). "
                        "Free some space there, or choose another checkpoint_path."
                    )
                del self._queued[number, task]
        return None

    def _keep_flushing(self) -> None:
        while not self._closed.wait(FLUSH_SECS):
            if failure := self._flush():
                progress.warn(f"No requests are sent for now: {failure}")
                with self._engine.paused():
                    self._retry()

    def _retry(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECS
        while not self._closed.wait(FLUSH_SECS / 5) and (failure := self._flush()):
            if time.monotonic() > deadline:
                self._failure = failure
