"""Stops a job whose workers have another beam-llm than its launcher."""

import importlib

import apache_beam as beam

from beam_llm import __version__
from beam_llm.core.errors import ConfigurationError


class CheckWorkerVersion(beam.PTransform):
    """Passes elements on only where the versions match. Put it before the steps that start an engine."""

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        expected = __version__

        # A nested function is pickled by value, so it also runs on a worker that lacks this module.
        def check(element):  # type: ignore[no-untyped-def]
            found = getattr(importlib.import_module("beam_llm"), "__version__", "0.1.0")
            if found != expected:
                raise ConfigurationError(
                    f"the workers have beam-llm {found}, and the job was launched from {expected}. "
                    f"Build the worker image from {expected}, or launch from {found}."
                )
            return element

        # Such a worker may be unable to load the steps that `elements` is fused with. This one stands alone.
        _ = elements.pipeline | "Start" >> beam.Impulse() | "Alone" >> beam.Map(check)
        return elements | "Each" >> beam.Map(check).with_output_types(elements.element_type)
