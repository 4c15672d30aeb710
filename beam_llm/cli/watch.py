"""Shows a running job: a live bar on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from beam_llm.cli.terminal import escaped_output, printable, warn
from beam_llm.core.progress import Progress
from beam_llm.job.handle import InferenceRun

_LINE_EVERY_SECS = 10
_RATE_OVER_SECS = 30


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


def watch(run: InferenceRun, console: Console, interval: float) -> None:
    """Returns when the job has ended."""
    meter = Meter()
    started = last_line = time.monotonic()
    last_status, spinner = "", Spinner("dots")
    with Live(console=console, transient=True, auto_refresh=False) as live, escaped_output():
        while True:
            ended, progress, now = run.is_complete(), run.progress(), time.monotonic()
            for warning in progress.warnings:
                warn(warning)
            if ended:
                return
            text = printable(meter.describe(progress, now))
            if console.is_terminal:
                live.update(_display(progress, text, now - started, spinner), refresh=True)
            elif (progress.status and progress.status != last_status) or now - last_line > _LINE_EVERY_SECS:
                if text != last_status:
                    console.print(text)
                last_status, last_line = progress.status, now
            run._pause(interval)


def _display(progress: Progress, text: str, elapsed: float, spinner: Spinner) -> Table:
    line = Table.grid(padding=(0, 1))
    if progress.status or not progress.counts["rows_read"]:
        line.add_row(spinner, Text(f"{elapsed:.0f} s", "dim"), Text(text))
    else:
        line.add_row(ProgressBar(progress.counts["rows_read"], rows_done(progress), width=20), Text(text))
    return line
