"""The lines that end a job's output."""

from collections.abc import Iterator, Mapping
from typing import Any

from beam_llm.job.summary import summary_rows


def summary_lines(report: Mapping[str, Any]) -> Iterator[str]:
    done = report["status"] == "DONE"
    if "rows" in report:
        yield f"{'Done' if done else 'Failed'} in {report['seconds']:g} s"
        yield from (f"  {label:<8}{text}" for label, text in summary_rows(report))
    if done:
        yield f"  {'Output':<8}{report['output_table']}"
