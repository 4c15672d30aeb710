"""Gives `field_columns` their order: the one that the checkpoint keeps, or else the best for a sample."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2

from beam_llm.connectors.base import Source
from beam_llm.core.block import Block
from beam_llm.inference.workload import Workload
from beam_llm.planning.field_search import best_order
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.templates import field_line

SAMPLE_CELLS = 500_000
_SAMPLE_CHARS = 64 << 20
_SAMPLE_BLOCKS = 512
_SECTIONS = 16
_UNKNOWN_SIZE_TO_SAMPLE = 10
_LOGGER = logging.getLogger("beam_llm")


def choose_order(
    source: Source, limit: int | None, workload: Workload, prompter: Prompter
) -> tuple[str, ...]:
    """Reads the start of several sections of the table, so that the time does not grow with its size."""
    if len(prompter.field_columns) == 1:
        return prompter.field_columns
    sample = _Sample(workload, prompter)
    sections = [source.blocks(limit)] if limit else source.sections(_SECTIONS)
    # What one section leaves of its share goes to the next.
    is_whole = all([sample.read(each, done / len(sections)) for done, each in enumerate(sections, 1)])  # noqa: C419
    if not (size := len(sample.leads)):
        return prompter.field_columns
    rows = size
    if not is_whole:
        rows = source.estimate_rows(sample.bytes / size) or _UNKNOWN_SIZE_TO_SAMPLE * size
        rows = max(min(rows, limit or rows), size)
    order = best_order(sample.lines, sample.leads, rows)
    _LOGGER.info("Fields in order, from %s rows: %s", f"{size:,}", ", ".join(order))
    return order


class _Sample:
    def __init__(self, workload: Workload, prompter: Prompter) -> None:
        # Sorted, so that the order given does not decide a tie.
        self.lines: dict[str, list[str]] = {name: [] for name in sorted(prompter.field_columns)}
        self.leads: list[str] = []
        self.bytes = 0
        self._workload, self._before = workload, prompter.columns_before_fields()
        self._blocks = self._chars = 0

    def read(self, blocks: Iterable[Block], share: float) -> bool:
        """Reads until the sample has `share` of its full size. True if the blocks ended first."""
        for block in blocks:
            for row, lines in self._rows(block):
                self.leads.append(repr([row.get(name) for name in self._before]))
                for own, line in zip(self.lines.values(), lines, strict=True):
                    own.append(line)
                self._chars += len(self.leads[-1]) + sum(map(len, lines))
            self._blocks += 1
            self.bytes += block.nbytes
            cells = len(self.leads) * len(self.lines)
            if max(cells / SAMPLE_CELLS, self._chars / _SAMPLE_CHARS, self._blocks / _SAMPLE_BLOCKS) >= share:
                return False
        return True

    def _rows(self, block: Block) -> Iterator[tuple[dict[str, Any], list[str]]]:
        """Those that would get a request."""
        rows = self._workload.task_input(block).values([*self.lines, *self._before])
        for row, error in zip(rows, block.errors, strict=True):
            try:
                if not error:
                    yield row, [field_line(name, row.get(name)) for name in self.lines]
            except (jinja2.TemplateError, ValueError, TypeError):  # Such as bytes, which cannot be printed.
                continue
