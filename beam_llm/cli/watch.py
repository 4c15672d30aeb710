"""Shows a running job: a live bar on a terminal, and plain lines anywhere else."""

import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from beam_llm.cli.terminal import escaped_output, printable, warn
from beam_llm.core.progress import Meter, Progress, rows_done
from beam_llm.job.handle import InferenceRun

_LINE_EVERY_SECS = 10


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
