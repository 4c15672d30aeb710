"""The steps that cut an input's files into pieces on workers."""

import os
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput

from beam_llm.connectors.files import chunks
from beam_llm.connectors.files.listing import Listing
from beam_llm.connectors.files.reader import Reader
from beam_llm.connectors.files.source import cut, unchanged
from beam_llm.connectors.files.text import TextReader
from beam_llm.core.storage import File


class CutFiles(beam.PTransform):
    """Cuts files in parallel. A large text file is also cut in parallel within itself: see `chunks`."""

    def __init__(self, listing: Listing, reader: Reader) -> None:
        super().__init__()
        self._listing, self._reader = listing, reader

    def expand(self, begin: Any) -> Any:
        listing, reader = self._listing, self._reader
        files = begin | beam.Impulse() | "List" >> beam.FlatMap(lambda _: listing.files()) | beam.Reshuffle()
        if not isinstance(reader, TextReader) or max(f.size for f in listing.files()) <= chunks.CHUNK_BYTES:
            return files | "Whole" >> beam.FlatMap(lambda file: cut([file], reader, None))
        planned = files | "Plan" >> beam.FlatMap(_plan, reader).with_outputs("chunks", main="pieces")
        spans = (
            planned.chunks
            | "Spread" >> beam.Reshuffle()
            | "Count" >> beam.MapTuple(_count)
            | beam.GroupByKey()
            | "Stitch" >> beam.FlatMapTuple(_stitch)
        )
        return (planned.pieces, spans) | beam.Flatten()


def _plan(file: File, reader: TextReader) -> Iterator[Any]:
    with unchanged(file):
        planned = reader.chunks(file)
    if planned:
        yield from (TaggedOutput("chunks", (file, chunk)) for chunk in planned)
    else:
        yield from cut([file], reader, None)


def _count(file: File, chunk: chunks.Chunk) -> tuple[bytes, Any]:
    with unchanged(file):
        return os.fsencode(file.path), (file, chunks.count(chunk))


def _stitch(_: bytes, counted: Any) -> Iterator[Any]:
    files, parts = zip(*counted, strict=True)
    return ((files[0], span) for span in chunks.stitch(parts))
