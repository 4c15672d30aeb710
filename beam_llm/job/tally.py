"""The counts behind a job's report and its error gate."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from beam_llm.core.block import Block
from beam_llm.core.hashing import content_hash
from beam_llm.core.response import TOKEN_COUNTS
from beam_llm.inference.sender import Answered
from beam_llm.inference.workload import Workload
from beam_llm.job.charts import Charts

_FEW_ERRORS = 10
_FEW_ERRORS_SHARE = 0.05


@dataclass(frozen=True)
class RowSum:
    """A count of rows, and a digest of their hashes that does not depend on their order."""

    rows: int = 0
    digest: int = 0

    @classmethod
    def of(cls, hashes: Sequence[Any]) -> Self:
        return cls(len(hashes), sum(map(int, hashes, itertools.repeat(16))) % 2**128)

    def __add__(self, other: "RowSum") -> "RowSum":
        return RowSum(self.rows + other.rows, (self.digest + other.digest) % 2**128)

    def __str__(self) -> str:
        return f"{self.rows}-{self.digest:x}"


def content_sum(block: Block, workload: Workload) -> RowSum:
    """Of the rows' whole content, which is what their ids hash unless they have keys."""
    return RowSum.of(
        list(map(content_hash, block.values())) if workload.pk_columns else workload.identify(block).ids
    )


@dataclass
class Tally:
    content_read: RowSum = field(default_factory=RowSum)
    ids_read: RowSum = field(default_factory=RowSum)
    ids_answered: RowSum = field(default_factory=RowSum)
    counts: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)
    prompt_errors: dict[str, int] = field(default_factory=dict)
    """With several prompts, the rows that failed in each."""
    prompt_examples: dict[str, str] = field(default_factory=dict)
    charts: Charts = field(default_factory=Charts)

    def add_input(self, block: Block, workload: Workload) -> None:
        self.content_read += content_sum(block, workload)
        self.ids_read += RowSum.of(workload.identify(block).ids)
        if block.log:
            self.skipped += block.log.skipped
            self.notes |= block.log.notes

    def add_output(self, answered: Answered, answer_columns: Sequence[str]) -> None:
        rows = answered.rows
        self.counts.update(answered.counts)
        self.ids_answered += RowSum.of(rows.ids)
        self.notes.update(answered.notes)
        self.charts.add(rows, answered.arrivals, answer_columns)
        for error in filter(None, rows.errors):
            self.errors[error.code] += 1
            self.examples.setdefault(error.code, error.message)
        for name in answer_columns:
            errors: Sequence[Any] = rows.errors
            if len(answer_columns) > 1:
                errors = rows.column(f"{name}_error")
                self._add_prompt_errors(name, sum(map(bool, errors)), next(filter(None, errors), None))
            reasons = zip(rows.column(f"{name}_finish_reason"), errors, strict=True)
            self.counts["cut_off"] += sum(reason == "length" and not error for reason, error in reasons)

    def _add_prompt_errors(self, name: str, count: int, example: str | None) -> None:
        self.prompt_errors[name] = self.prompt_errors.get(name, 0) + count
        if example:
            self.prompt_examples.setdefault(name, example)

    def merge(self, other: "Tally") -> None:
        self.content_read += other.content_read
        self.ids_read += other.ids_read
        self.ids_answered += other.ids_answered
        self.counts.update(other.counts)
        self.errors.update(other.errors)
        self.skipped.update(other.skipped)
        self.examples = other.examples | self.examples
        self.notes |= other.notes
        self.charts.merge(other.charts)
        for name, count in other.prompt_errors.items():
            self._add_prompt_errors(name, count, other.prompt_examples.get(name))

    def too_many_errors(self, max_error_rate: float | None) -> bool:
        """Each of several prompts is judged as it would be in a job of its own."""
        errors, rows = max(self.prompt_errors.values(), default=self.errors.total()), self.counts["rows"]
        if not errors:
            return False
        if max_error_rate is not None:
            return errors / rows > max_error_rate
        return errors == rows or (errors > _FEW_ERRORS and errors / rows > _FEW_ERRORS_SHARE)

    def describe_errors(self) -> str:
        """Why the gate has closed."""
        of_rows, result = f"of {self.counts['rows']:,} rows failed", "so nothing was committed"
        if self.prompt_errors:
            name, count = max(self.prompt_errors.items(), key=lambda each: each[1])
            return f'{count:,} {of_rows} in prompt "{name}", {result}. Such as: {self.prompt_examples[name]}'
        code, _ = self.errors.most_common(1)[0]
        return f"{self.errors.total():,} {of_rows}, {result}. Most often: {code}: {self.examples[code]}"

    def summary(self) -> dict[str, Any]:
        """Tokens are those of this run's own requests: a merged or reused row adds none."""
        counts = self.counts
        prompts = {
            name: {"error_rows": count, "example": self.prompt_examples.get(name)}
            for name, count in self.prompt_errors.items()
        }
        return {
            "rows": counts["rows"],
            "error_rows": self.errors.total(),
            "errors": {
                code: {"count": n, "example": self.examples[code]} for code, n in self.errors.most_common()
            },
            **({"prompts": prompts} if prompts else {}),
            "requests": counts["requests"],
            "duplicate_rows": counts["rows_duplicate"],
            "reused_rows": counts["rows_reused"],
            "cut_off_rows": counts["cut_off"],
            "skipped_rows": dict(sorted(self.skipped.items())),
            **{name: counts[name] for name in TOKEN_COUNTS},
            "cached_share": round(counts["cached_tokens"] / max(counts["prompt_tokens"], 1), 4),
            "notes": sorted(self.notes) or ([] if counts["rows"] else ["the input is empty: it has no rows"]),
        }
