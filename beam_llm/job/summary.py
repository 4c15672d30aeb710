"""A job's report in words, for the terminal, a notebook and the HTML report."""

from collections.abc import Iterator, Mapping
from typing import Any

_EXAMPLE_CHARS = 200


def summary_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Labels with their texts, for a report that has counts."""
    saved = {"duplicate_rows": "duplicates sent once", "reused_rows": "reused from the checkpoint"}
    details = [f"{report['rows'] - report['error_rows']:,} answered", f"{report['error_rows']:,} failed"]
    savings = [f"{report[name]:,} {words}" for name, words in saved.items() if report[name]]
    prompts = report.get("prompts", {})
    yield "Rows", f"{report['rows']:,}: {', '.join(details if prompts else details + savings)}"
    if prompts:
        yield "Prompts", ", ".join([f"{len(prompts)} a row: {report['requests']:,} requests sent", *savings])
    for order in dict.fromkeys(map(", ".join, report.get("field_order", {}).values())):
        yield "Fields", order
    # The report of an earlier release has no such count.
    if skipped := report.get("skipped_rows"):
        kinds = (f"{n:,} {kind.replace('_', ' ')} row{'s' * (n != 1)}" for kind, n in skipped.items())
        yield "Skipped", ", ".join(kinds)
    errors = [(each["count"], code, each["example"]) for code, each in report["errors"].items()]
    if prompts:
        errors = [(each["error_rows"], f"in {name}", each["example"]) for name, each in prompts.items()]
    for count, kind, text in (each for each in errors if each[0]):
        example = " ".join(text.split())
        shortened = example if len(example) <= _EXAMPLE_CHARS else f"{example[:_EXAMPLE_CHARS]}..."
        yield "Errors", f"{count:,} {kind}, such as: {shortened}"
    tokens = f"{report['prompt_tokens']:,} prompt"
    if report["completion_tokens"] or not report["prompt_tokens"]:  # Only generation reports the others.
        tokens += (
            f" ({report['cached_share']:.0%} served from cache), {report['completion_tokens']:,} generated"
        )
    yield "Tokens", tokens
    if report["cut_off_rows"]:
        yield "Note", f"{report['cut_off_rows']:,} answers were cut off at max_new_tokens"
    for note in report["notes"]:
        yield "Note", note


def duration(seconds: float) -> str:
    if seconds < 99.95:
        return f"{round(seconds, 1):g} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
