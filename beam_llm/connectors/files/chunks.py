"""Splits a large text file with no one thread reading all of it.

A worker that seeks to an offset knows neither its line nor whether it is inside a quoted CSV cell. So each
chunk of bytes is first counted, in parallel, for both cases. `stitch` then goes through the counts alone.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from beam_llm.connectors.files.csv_syntax import Csv
from beam_llm.connectors.files.layout import Layout, Span
from beam_llm.connectors.files.records import Record, read_lines

CHUNK_BYTES = 16 << 20
"""A multiple of 4, so that a chunk starts between the code units of UTF-16 and UTF-32."""


@dataclass(frozen=True)
class Chunk:
    """It owns the lines that start after its line ends. They count from 1; line 0 has its first byte."""

    layout: Layout
    offset: int
    size: int
    lines: int = 0
    exits: dict[int, int] = field(default_factory=dict)
    """By the line of its first record, the line of the first record after its own."""


def plan_chunks(layout: Layout, size: int) -> list[Chunk]:
    """None if the file can only be read from its start."""
    if not (layout.file.is_seekable and layout.syntax.is_line_based):
        return []
    return [Chunk(layout, offset, CHUNK_BYTES) for offset in range(0, size, CHUNK_BYTES)]


def count(chunk: Chunk) -> Chunk:
    chunk = replace(chunk, lines=chunk.layout.file.count_line_ends(chunk.offset, chunk.size))
    syntax = chunk.layout.syntax
    if not isinstance(syntax, Csv):
        return chunk
    if not chunk.offset:
        return replace(chunk, exits=_find_exits(chunk, syntax, syntax.first_line - 1))
    return replace(chunk, exits=_find_exits(chunk, syntax, None) if chunk.lines else {})


def stitch(counted: Iterable[Chunk]) -> Iterator[Span]:
    """Spans that have each record of one file once."""
    chunks = sorted(counted, key=lambda chunk: chunk.offset)
    syntax = chunks[0].layout.syntax
    line, first = 1, syntax.first_line
    for chunk in chunks:
        last = line + chunk.lines
        # A file that ends in its header gets a span too, which counts the rows above that.
        if first <= last or (chunk is chunks[-1] and first == syntax.first_line):
            yield Span(chunk.layout, chunk.offset, line, first, last)
            if isinstance(syntax, Csv):
                # Only a row over the size limit, or a title longer than a chunk, was not foreseen.
                entry = first - line
                exits = chunk.exits if entry in chunk.exits else _find_exits(chunk, syntax, entry)
                first = line + exits[entry]
            else:
                first = last + 1
        line = last


def _find_exits(chunk: Chunk, syntax: Csv, entry: int | None) -> dict[int, int]:
    """With no `entry`, for both lines that can be it: the first, and the one after an open cell's record."""
    with chunk.layout.file.open(chunk.offset) as stream:
        lines = read_lines(stream, 0)
        own = list(itertools.islice(lines, chunk.lines + 1))
        entries = {1, 1 + len(syntax.continuation(0, iter(own[1:]), []))} if entry is None else {entry}
        return {
            start: _exit(syntax.join(itertools.chain(own[start:], later)), chunk.lines)
            for start, later in zip(entries, itertools.tee(lines, len(entries)), strict=True)
        }


def _exit(found: Iterator[Record], last: int) -> int:
    return next((line for line, _ in found if line > last), sys.maxsize)
