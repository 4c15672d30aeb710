"""The file that `report` names: JSON, or a page that needs no script and no other file."""

import bisect
import itertools
import json
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from typing import Any

from beam_llm.job.charts import TOKEN_BITS, Charts, Timeline
from beam_llm.job.summary import duration, summary_rows

_MAX_BINS = 32
_LABELS_SHOWN = 12
_SHORT_LABEL_CHARS = 40


def report_file(
    path: str, report: Mapping[str, Any], charts: Charts | None = None, started: float = 0
) -> bytes:
    """`started` is the time of the launch."""
    if not path.lower().endswith((".html", ".htm")):
        return f"{json.dumps(report, indent=2)}\n".encode()
    import jinja2

    charts = charts or Charts()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": "{:,}".format, "percent": _percent, "duration": duration}
    page = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    spreads = {title: _spread(labels) for title, labels in charts.labels.items() if labels}
    return page.render(
        report=report,
        summary=list(summary_rows(report)) if "rows" in report else [],
        progress=_progress(charts.timeline, started, report["seconds"]) if charts.timeline.rows else None,
        histograms={column: _histogram(counts) for column, counts in charts.tokens.items()},
        spreads={title: spread for title, spread in spreads.items() if spread},
        failed_rows=charts.failed_rows,
    ).encode(errors="backslashreplace")


def _progress(timeline: Timeline, started: float, seconds: float) -> dict[str, Any]:
    """The rows answered so far at the end of each tick, as points in a square of 100."""
    ticks = range(min(timeline.rows) - 1, max(timeline.rows) + 1)
    # A worker's clock may differ from the launcher's.
    times = [max((tick + 1) * timeline.tick_secs - started, 0) for tick in ticks]
    totals = list(itertools.accumulate(timeline.rows[tick] for tick in ticks))
    end, rows = max(seconds, times[-1], timeline.tick_secs), totals[-1]
    points = [(0, 0), *zip(times, totals, strict=True), (end, rows)]
    return {
        "points": " ".join(f"{100 * x / end:.2f},{100 - 100 * y / rows:.2f}" for x, y in points),
        "rows": rows,
        "first": times[1],
        "last": times[-1],
        "end": end,
    }


def _histogram(counts: Counter[int]) -> dict[str, Any]:
    """Bins are a power of two wide, and so never split what was rounded together."""
    values = sorted(counts)
    low, high = values[0], values[-1]
    width = 1 << max(high.bit_length() - TOKEN_BITS, 0)
    while high // width - low // width >= _MAX_BINS:
        width *= 2
    bins = dict.fromkeys(range(low - low % width, high + 1, width), 0)
    for value, rows in counts.items():
        bins[value - value % width] += rows
    totals = list(itertools.accumulate(counts[value] for value in values))
    median, p95 = (values[bisect.bisect_left(totals, share * totals[-1])] for share in (0.5, 0.95))
    return {"bins": bins, "width": width, "median": median, "p95": p95, "longest": high}


def _spread(labels: Counter[Any]) -> dict[str, Any] | None:
    """The commonest labels. None for names or prose: values that seldom repeat, and are many or long."""
    is_long = any(len(str(label)) > _SHORT_LABEL_CHARS for label in labels)
    if len(labels) > labels.total() / 2 and (is_long or len(labels) > _LABELS_SHOWN):
        return None
    shown = labels.most_common(_LABELS_SHOWN)
    if all(isinstance(label, int) for label in labels):
        shown.sort()
    return {
        "shown": [(json.dumps(x) if isinstance(x, bool) else x, count) for x, count in shown],
        "total": labels.total(),
        "others": len(labels) - len(shown),
        "rest": labels.total() - sum(count for _, count in shown),
    }


def _percent(part: float, whole: float) -> str:
    """Never 0% for some, or 100% for nearly all."""
    share = part / (whole or 1)
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
