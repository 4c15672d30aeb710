"""The counts behind a job's report and its error gate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from beam_llm.core.response import TOKEN_COUNTS
from beam_llm.inference.sender import Answered

_FEW_ERRORS = 10
_FEW_ERRORS_SHARE = 0.05


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)

    def add(self, answered: Answered, answer_columns: Sequence[str]) -> None:
        rows = answered.rows
        self.counts.update(answered.counts, rows=len(rows))
        self.notes.update(answered.notes)
        for error in filter(None, rows.errors):
            self.errors[error.code] += 1
            self.examples.setdefault(error.code, error.message)
        reasons = zip(*(rows.column(f"{name}_finish_reason") for name in answer_columns), strict=True)
        self.counts["cut_off"] += sum(
            "length" in each and not e for each, e in zip(reasons, rows.errors, strict=True)
        )

    def merge(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.errors.update(other.errors)
        self.examples = other.examples | self.examples
        self.notes |= other.notes

    def too_many_errors(self, max_error_rate: float | None) -> bool:
        errors, rows = self.errors.total(), self.counts["rows"]
        if not errors:
            return False
        if max_error_rate is not None:
            return errors / rows > max_error_rate
        return errors == rows or (errors > _FEW_ERRORS and errors / rows > _FEW_ERRORS_SHARE)

    def summary(self) -> dict[str, Any]:
        """Tokens are those of this run's own requests: a merged or reused row adds none."""
        counts = self.counts
        return {
            "rows": counts["rows"],
            "error_rows": self.errors.total(),
            "errors": {
                code: {"count": n, "example": self.examples[code]} for code, n in self.errors.most_common()
            },
            "requests": counts["requests"],
            "duplicate_rows": counts["rows_duplicate"],
            "reused_rows": counts["rows_reused"],
            "cut_off_rows": counts["cut_off"],
            **{name: counts[name] for name in TOKEN_COUNTS},
            "cached_share": round(counts["cached_tokens"] / max(counts["prompt_tokens"], 1), 4),
            "notes": sorted(self.notes),
        }
