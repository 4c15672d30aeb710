"""Counts and live progress, from a job's workers to whoever launched it.

The local runner gives metrics only once a job has succeeded, and cannot be cancelled. So each worker
process of a local job publishes its counts in the run's folder, and looks there for a cancellation.
"""

import fcntl
import json
import logging
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from beam_llm.core.errors import JobError

METRICS_NAMESPACE = "beam_llm"
CANCEL_FILE = "cancel"
_INTERVAL_SECS = 0.2
_RATE_OVER_SECS = 30
_WARNINGS_KEPT = 20
_LOGGER = logging.getLogger("beam_llm")


@dataclass
class Progress:
    status: str = ""
    """What the job waits for, such as the engine's start. Empty while answers flow."""
    counts: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Meter:
    """Turns counts into words. Rates leave out the time spent waiting for the engine."""

    _history: deque[tuple[float, int, int]] = field(default_factory=deque)

    def describe(self, progress: Progress, now: float) -> str:
        counts = progress.counts
        answered, tokens = counts["rows_answered"], counts["prompt_tokens"] + counts["completion_tokens"]
        if progress.status:
            self._history.clear()
            return progress.status
        self._history.append((now, answered, tokens))
        while len(self._history) > 2 and now - self._history[1][0] > _RATE_OVER_SECS:
            self._history.popleft()
        if not counts["rows_read"]:
            return "Reading the input"
        parts = [f"{rows_done(progress):,}/{counts['rows_read']:,} rows"]
        then, answered_then, tokens_then = self._history[0]
        if answered > answered_then and now > then:
            left = (counts["rows_read"] - rows_done(progress)) * (now - then) / (answered - answered_then)
            parts += [f"{(tokens - tokens_then) / (now - then):,.0f} tokens/s"]
            parts += [f"{timedelta(seconds=round(max(left, 0)))} left"]
        if counts["prompt_tokens"]:
            parts.insert(
                min(2, len(parts)), f"{counts['cached_tokens'] / counts['prompt_tokens']:.0%} cached"
            )
        return ", ".join(parts)


def rows_done(progress: Progress) -> int:
    return progress.counts["rows_answered"] + progress.counts["rows_settled"]


class Monitor:
    """One process's link to a local job's folder. With no folder it does nothing."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder
        self._progress = Progress()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        if folder:
            threading.Thread(target=self._keep_publishing, daemon=True).start()

    def __reduce__(self) -> tuple[object, ...]:
        return monitor_for, (self.folder,)

    def add(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            for name, number in counts.items():
                self._progress.counts[name] += number

    def set_status(self, status: str) -> None:
        self._progress.status = status

    def raise_if_cancelled(self) -> None:
        if self.folder and os.path.exists(f"{self.folder}/{CANCEL_FILE}"):
            raise JobError("The job was cancelled.")

    @contextmanager
    def commit_lock(self) -> Iterator[None]:
        """Held from the gate to the report, so that a cancellation comes before a commit or after it."""
        with open(f"{self.folder}/commit.lock" if self.folder else os.devnull, "a") as file:
            if self.folder:
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def close(self) -> None:
        """Publishes the final counts."""
        self._closed.set()
        self._publish()

    def _keep_publishing(self) -> None:
        while not self._closed.wait(_INTERVAL_SECS):
            self._publish()

    def _publish(self) -> None:
        file = Path(str(self.folder), f"progress-{os.getpid()}.json")
        with self._lock, suppress(OSError):
            file.with_suffix(".new").write_text(json.dumps(list(vars(self._progress).values())))
            file.with_suffix(".new").replace(file)


_monitors: dict[str | None, Monitor] = {}
_status = ""
_lock = threading.Lock()


def monitor_for(folder: str | None) -> Monitor:
    with _lock:
        if folder not in _monitors:
            _monitors[folder] = Monitor(folder)
        return _monitors[folder]


def count(counts: Mapping[str, int], monitor: Monitor | None = None) -> None:
    """Adds to Beam's counters, which only the thread that runs a step can do, and to any live progress."""
    if monitor:
        monitor.add(counts)
    if "apache_beam" not in sys.modules:  # No pipeline runs, as in a preview.
        return
    from apache_beam.metrics import Metrics

    for name, number in counts.items():
        if number:
            Metrics.counter(METRICS_NAMESPACE, name).inc(number)


def set_status(status: str) -> None:
    """For every job in this process, since they share their engines."""
    global _status
    changed, _status = status != _status, status
    for monitor in _open_monitors():
        monitor.set_status(status)
    if changed and status:
        _LOGGER.info("%s", status)


def warn(message: str) -> None:
    _LOGGER.warning("%s", message)
    for monitor in _open_monitors():
        if len(monitor._progress.warnings) < _WARNINGS_KEPT:
            monitor._progress.warnings.append(message)


def read(folder: Path) -> Progress:
    """The sum of what every worker process has published."""
    total = Progress()
    for file in folder.glob("progress-*.json"):
        with suppress(FileNotFoundError):
            status, counts, warnings = json.loads(file.read_text())
            total.status = total.status or status
            total.counts.update(counts)
            total.warnings += warnings
    return total


def _open_monitors() -> list[Monitor]:
    with _lock:
        return [monitor for monitor in _monitors.values() if not monitor._closed.is_set()]
