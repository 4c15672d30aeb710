"""A job's report in words."""

from collections.abc import Iterator, Mapping
from typing import Any

_EXAMPLE_CHARS = 200


def summary_lines(report: Mapping[str, Any]) -> Iterator[str]:
    done = report["status"] == "DONE"
    if "rows" in report:
        yield f"{'Done' if done else 'Failed'} in {report['seconds']:g} s"
        yield from (f"  {label:<8}{text}" for label, text in _counts(report))
    if done:
        yield f"  {'Output':<8}{report['output_table']}"


def _counts(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    saved = {"duplicate_rows": "duplicates sent once", "reused_rows": "reused from the checkpoint"}
    details = [f"{report['rows'] - report['error_rows']:,} answered", f"{report['error_rows']:,} failed"]
    details += [f"{report[name]:,} {words}" for name, words in saved.items() if report[name]]
    yield "Rows", f"{report['rows']:,}: {', '.join(details)}"
    # The report of an earlier release has no such count.
    if skipped := report.get("skipped_rows"):
        kinds = (f"{n:,} {kind.replace('_', ' ')} row{'s' * (n != 1)}" for kind, n in skipped.items())
        yield "Skipped", ", ".join(kinds)
    for code, error in report["errors"].items():
        example = " ".join(error["example"].split())
        shortened = example if len(example) <= _EXAMPLE_CHARS else f"{example[:_EXAMPLE_CHARS]}..."
        yield "Errors", f"{error['count']:,} {code}, such as: {shortened}"
    yield (
        "Tokens",
        f"{report['prompt_tokens']:,} prompt ({report['cached_share']:.0%} served from cache), "
        f"{report['completion_tokens']:,} generated",
    )
    if report["cut_off_rows"]:
        yield "Note", f"{report['cut_off_rows']:,} answers were cut off at max_new_tokens"
    for note in report["notes"]:
        yield "Note", note
