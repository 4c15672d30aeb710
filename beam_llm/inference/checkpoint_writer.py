"""Makes replies durable within seconds of their arrival, and stops the spending when it cannot."""

import threading
import time
import uuid
from collections import defaultdict, deque

from beam_llm.core import progress
from beam_llm.core.errors import JobError
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import Reply
from beam_llm.inference.checkpoint import RANGES_A_FILE, Checkpoint
from beam_llm.inference.checkpoint_entry import CheckpointEntry, RequestId, to_entry, to_table
from beam_llm.tasks.base import Task

FLUSH_SECS = 5.0
PATIENCE_SECS = 60.0
"""How long writes may keep failing before the job does."""
FILES_A_MERGE = 32
_FLUSH_BYTES = 4 << 20
"""This much is written without waiting. A few seconds of vectors could otherwise fill the memory."""

_writers: dict[Checkpoint, "CheckpointWriter"] = {}
_writers_lock = threading.Lock()


def open_writer(checkpoint: Checkpoint, engine: Engine) -> "CheckpointWriter":
    """The writer that this process's threads share. Each caller must close it once."""
    with _writers_lock:
        writer = _writers.get(checkpoint) or _writers.setdefault(checkpoint, CheckpointWriter(checkpoint))
        if not writer.users:
            writer.start(engine)
        writer.users += 1
        return writer


class CheckpointWriter:
    """Queues replies, writes them as one file every few seconds, and merges those files as they add up."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.users = 0
        self._checkpoint, self._name = checkpoint, uuid.uuid4().hex[:12]
        self._arrived: deque[tuple[int, Task, RequestId, Reply]] = deque()
        self._queued: dict[object, dict[int, list[CheckpointEntry]]] = defaultdict(lambda: defaultdict(list))
        """By the type of their values, then by range."""
        self._files = self._arrived_bytes = 0
        self._is_due = threading.Event()
        self._lock, self._merging = threading.Lock(), threading.Lock()

    def start(self, engine: Engine) -> None:
        self._failure: JobError | None = None
        self._stopped, self._is_due = events = threading.Event(), threading.Event()
        threading.Thread(target=self._keep_flushing, args=(engine, *events), daemon=True).start()

    def add(self, number: int, task: Task, request: RequestId, reply: Reply) -> None:
        """Does next to nothing, since it runs on the loop that all requests share."""
        self._arrived.append((number, task, request, reply))
        self._arrived_bytes += len(reply.text or b"")
        if self._arrived_bytes >= _FLUSH_BYTES:
            self._arrived_bytes = 0
            self._is_due.set()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Makes all that is queued durable. Raises `JobError` if it cannot."""
        with _writers_lock:
            self.users -= 1
            if not self.users:
                self._stopped.set()
                self._is_due.set()
        # A second try, so that one transient error does not lose answers that are paid for.
        if self._flush() and (failure := self._flush()):
            raise failure
        self._merge_if_due()  # Also waits for one under way, which must not outlast the job's clean-up.

    def _flush(self) -> JobError | None:
        with self._lock:
            for _ in range(len(self._arrived)):
                number, task, request, reply = self._arrived.popleft()
                if entry := to_entry(task, request, reply):
                    self._queued[task.value_type][number].append(entry)
            for value_type, by_range in self._queued.items():
                while ranges := sorted(by_range)[:RANGES_A_FILE]:
                    entries = [entry for number in ranges for entry in by_range[number]]
                    try:
                        self._checkpoint.write(self._name, ranges, to_table(entries, value_type))
                    except Exception as error:  # Each file system has errors of its own.
                        return JobError(
                            f"cannot save answers in the checkpoint {self._checkpoint.root} ({error}). "
                            "Free some space there, or choose another checkpoint_path."
                        )
                    self._files += 1
                    for number in ranges:
                        del by_range[number]
            self._failure = None
        return None

    def _merge_if_due(self) -> None:
        with self._merging:
            if self._files >= FILES_A_MERGE:
                self._files = 0
                try:
                    self._checkpoint.merge(self._name)
                except Exception as error:  # The small files serve as well.
                    progress.warn(
                        f"Could not merge files in the checkpoint {self._checkpoint.root} ({error})"
                    )

    def _keep_flushing(self, engine: Engine, stopped: threading.Event, is_due: threading.Event) -> None:
        while True:
            is_due.wait(FLUSH_SECS)
            is_due.clear()
            if stopped.is_set():
                return
            if failure := self._flush():
                progress.warn(f"No requests are sent for now: {failure}")
                with engine.paused():
                    self._retry(stopped)
            else:
                self._merge_if_due()

    def _retry(self, stopped: threading.Event) -> None:
        deadline = time.monotonic() + PATIENCE_SECS
        while not stopped.wait(FLUSH_SECS / 5) and (failure := self._flush()):
            if time.monotonic() > deadline:
                self._failure = failure
