"""Reads and writes files through the connectors."""

import uuid
from collections import Counter
from unittest import mock

from beam_llm.connectors.base import Write
from beam_llm.connectors.files import FileSink, FileSource, chunks
from beam_llm.core.block import to_blocks
from beam_llm.core.row import Row
from tests.connectors.support import rows_in
from tests.support.pipelines import collect


def rows_of(source, limit=None):
    return rows_in(source.blocks(limit))


def read(folder, name, contents, **options):
    """The rows of a file with these contents."""
    return rows_in(read_blocks(folder, name, contents, **options))


def chunked_blocks(source, size):
    """The blocks that workers give once each file is split into chunks of `size` bytes."""
    with mock.patch.object(chunks, "CHUNK_BYTES", size):
        for file in source._listing.files():
            if planned := source._reader.chunks(file):
                splits = [(file, span) for span in chunks.stitch(map(chunks.count, reversed(planned)))]
            else:
                splits = [(file, piece) for _, piece in source._reader.cut(file, None)]
            for split in splits:
                yield from source.read_split(split)


def skipped_in(blocks):
    return dict(sum((block.log.skipped for block in blocks if block.log), Counter()))


def notes_in(blocks):
    return " ".join(note for block in blocks if block.log for note in block.log.notes)


def read_blocks(folder, name, contents, **options):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return list(FileSource(str(folder / name), **options).blocks())


def values(rows):
    assert [str(row.error) for row in rows if row.error] == []
    return [row.values for row in rows]


def outcomes(rows):
    """A row's values, or its error from the line number on."""
    return [row.error.message.partition(", ")[2] if row.error else row.values for row in rows]


def new_write(schema, operation="overwrite", token=None):
    attempt = uuid.uuid4().hex
    return Write(schema, operation, token or attempt, attempt)


def stage(sink, write, *bundles):
    """Stages each list of values as one bundle."""
    staged = []
    for bundle in bundles:
        step = sink.stage(write).fn
        step.start_bundle()
        for block in to_blocks(map(Row, bundle), write.schema):
            step.process(block)
        staged += [windowed.value for windowed in step.finish_bundle()]
    return staged


def save(path, schema, *bundles, operation="overwrite", token=None):
    sink, write = FileSink(str(path)), new_write(schema, operation, token)
    sink.check(write)
    sink.commit(stage(sink, write, *bundles), write)
    sink.clean_up(write)


def copy(source, path, workers=4):
    """Copies a source to a file in a real pipeline. Gives what was staged."""
    sink, write = FileSink(str(path)), new_write(source.schema)
    sink.check(write)
    staged = collect(lambda p: p | source.read() | sink.stage(write), workers=workers)
    sink.commit(staged, write)
    sink.clean_up(write)
    return staged
