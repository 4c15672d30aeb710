"""Drives a sink through its interface, as a job does."""

import pickle
import uuid

import apache_beam as beam

from beam_llm.connectors.base import Write
from beam_llm.core.block import Block
from beam_llm.core.row import Row
from tests.support.pipelines import collect


def new_write(schema, operation="append", token=None, partition_by=()):
    return Write(schema, operation, token or uuid.uuid4().hex, uuid.uuid4().hex, partition_by)


def as_on_a_worker(connector):
    return pickle.loads(pickle.dumps(connector))


def stage(sink, write, rows, **options):
    blocks = [Block.from_rows([Row(values)], write.schema) for values in rows]
    return collect(lambda p: p | beam.Create(blocks) | sink.stage(write), **options)


def rows_in(blocks):
    return [row for block in blocks for row in block.rows()]


def read(source, limit=None):
    return by_id(row.values for row in rows_in(collect(lambda p: p | as_on_a_worker(source).read(limit))))


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])
