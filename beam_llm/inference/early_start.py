"""Starts engines while the input is still read and shuffled, once it is known that they will have work."""

import time
from collections.abc import Iterable
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter

from beam_llm.batching.ordered import expected_engines
from beam_llm.core.errors import RowError
from beam_llm.engine.client import engine_for
from beam_llm.engine.spec import EngineSpec
from beam_llm.inference.workload import EncodedBlock

_SIGNALS_AN_ENGINE = 32
_HOLD_SECS = 2


def has_requests(block: EncodedBlock) -> bool:
    return not all(isinstance(request, RowError) for own in block.requests for request in own)


def start_engine(spec: EngineSpec) -> None:
    """Returns at once. The process holds the engine until its job or the process itself ends."""
    engine_for(spec).start()


class StartEngines(beam.PTransform):
    """If its input has any element, also starts the engines of the workers that had nothing to read.

    Beam cannot address a worker. So it sends more signals than the workers have threads, and each
    bundle holds its thread for a moment, which leaves the other bundles to other workers.
    """

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__()
        self._spec = spec

    def expand(self, found: beam.PCollection) -> beam.PCollection:
        count = _SIGNALS_AN_ENGINE * expected_engines(found.pipeline)
        return (
            found.pipeline
            | beam.Impulse()
            | "Signal" >> beam.FlatMap(_signals, AsIter(found), count)
            | beam.Reshuffle()
            | "Start" >> beam.ParDo(_Start(self._spec))
        )


def _signals(_: bytes, found: Iterable[Any], count: int) -> Iterable[Any]:
    return range(count if any(found) else 0)


class _Start(beam.DoFn):
    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec

    def start_bundle(self) -> None:
        self._has_started = False

    def process(self, _: Any) -> None:
        if not self._has_started:
            self._has_started = True
            start_engine(self._spec)
            time.sleep(_HOLD_SECS)
