"""Cuts a template into parts that can change places, each field with its label."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from beam_llm.core.errors import ConfigurationError
from beam_llm.tasks.templates import Template

# Between paragraphs, between lines, and after an expression with its punctuation.
_GAPS = (re.compile(r"\s*\n[ \t\r]*\n\s*"), re.compile(r"\s*\n\s*"), re.compile(r"(?<=\}\})[^\w\s{]*()\s*"))
_CLOSES = re.compile(r"</[\w-]+>|```$|\"\"\"$")


@dataclass(frozen=True)
class Part:
    source: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]
    gaps: tuple[str, ...]
    """The white space before, between and after the parts. It stays where it is."""

    @classmethod
    def of(cls, template: Template) -> Self:
        cutter = _Cutter(template)
        source = template.source
        end = len(source.rstrip())
        spans = list(cutter.cut(end - len(source.strip()), end, 0))
        edges = [0, *(edge for span in spans for edge in span), len(source)]
        return cls(
            tuple(Part(source[start:end], cutter.columns(start, end) or ()) for start, end in spans),
            tuple(source[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)),
        )

    def source(self, parts: Sequence[Part]) -> str:
        """The template with `parts` in place of its own."""
        return self.gaps[0] + "".join(
            part.source + gap for part, gap in zip(parts, self.gaps[1:], strict=True)
        )


class _Cutter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._source = template.source

    def columns(self, start: int, end: int) -> tuple[str, ...] | None:
        """None if the span is not a template by itself, as half of a loop is not."""
        try:
            return tuple(dataclasses.replace(self._template, source=self._source[start:end]).columns())
        except ConfigurationError:
            return None

    def cut(self, start: int, end: int, level: int) -> Iterator[tuple[int, int]]:
        """Cuts no finer than it takes to part the fields from each other."""
        spans = list(self._whole_spans(start, end, _GAPS[level]))
        # A lone paragraph may still hold fixed text after its one field.
        is_all = len(spans) == 1 and self._source[start:end] == self._source.strip()
        for span in self._with_labels(spans) if level else spans:
            if level + 1 < len(_GAPS) and (is_all or len(self.columns(*span) or ()) > 1):
                yield from self.cut(*span, level + 1)
            else:
                yield span

    def _whole_spans(self, start: int, end: int, gaps: re.Pattern[str]) -> Iterator[tuple[int, int]]:
        for gap in gaps.finditer(self._source, start, end):
            edge = gap.start(gaps.groups)
            if start < edge and gap.end() < end and self.columns(start, edge) is not None:
                yield start, edge
                start = gap.end()
        yield start, end

    def _with_labels(self, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """A line that ends in ":" or opens a tag goes with the next, and a closing tag with the last."""
        joined = list(spans[:1])
        for start, end in spans[1:]:
            has_field = bool(self.columns(*joined[-1]))
            is_label = self._source[: joined[-1][1]].endswith((":", ">", "```", '"""'))
            is_fixed = not self.columns(start, end)
            if _CLOSES.match(self._source, start, end) if has_field else is_label or is_fixed:
                joined[-1] = joined[-1][0], end
            else:
                joined.append((start, end))
        return joined
