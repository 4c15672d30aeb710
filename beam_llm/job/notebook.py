"""A job in a notebook: live progress, then its summary and its rows as tables. All text is escaped."""

import sys
import time
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from beam_llm.core.progress import Meter, Progress, rows_done
from beam_llm.job.summary import duration, summary_rows

_REDRAW_SECS = 0.5
_CELL_CHARS = 200


def in_notebook() -> bool:
    """IPython in a terminal has no kernel, and shows no HTML."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class LiveProgress:
    """One output of the running cell, which is redrawn in place."""

    def __init__(self) -> None:
        self._output = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)
        self._meter, self._drawn = Meter(), -_REDRAW_SECS

    def is_due(self) -> bool:
        return time.monotonic() - self._drawn >= _REDRAW_SECS

    def show(self, progress: Progress) -> None:
        self._drawn = time.monotonic()
        text, total = self._meter.describe(progress, self._drawn), progress.counts["rows_read"]
        # A bar with no value shows that something is under way.
        value = f' value="{rows_done(progress)}" max="{total}"' if total and not progress.status else ""
        self._draw(text, f"<progress{value}></progress> {escape(text)}", progress.warnings)

    def end(self, report: Mapping[str, Any], warnings: Iterable[str]) -> None:
        rows = list(summary_rows(report)) if "rows" in report else []
        title = report["status"].capitalize()
        title += f" in {duration(report['seconds'])}" if "seconds" in report else ""
        cell = 'style="text-align: left"'
        table = "".join(f"<tr><th {cell}>{escape(a)}</th><td {cell}>{escape(b)}</td></tr>" for a, b in rows)
        text = "\n".join([title, *map(": ".join, rows)])
        self._draw(text, f"<b>{escape(title)}</b><table>{table}</table>", warnings)

    def _draw(self, text: str, html: str, warnings: Iterable[str]) -> None:
        html += "".join(f"<p>Warning: {escape(warning)}</p>" for warning in warnings)
        self._output.update({"text/plain": text, "text/html": _without_math(html)}, raw=True)


def table_html(frame: Any, caption: str) -> str:
    """A pandas frame under a line of text."""
    cells = frame.astype(object).map(lambda value: _shorten(str(value)), na_action="ignore").fillna("")
    return _without_math(f"<p>{escape(caption)}</p>{cells.to_html()}")


def _shorten(text: str) -> str:
    return text if len(text) <= _CELL_CHARS else f"{text[:_CELL_CHARS]}…"


def _without_math(html: str) -> str:
    """Jupyter would typeset whatever stands between two dollar signs."""
    html = html.encode(errors="backslashreplace").decode()
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
