import apache_beam as beam
import pytest

import beam_llm
from tests.support.pipelines import collect
from tests.support.stand_in import MODEL


@pytest.fixture
def generate(server):
    def run(rows, **options):
        step = beam_llm.Generate(MODEL, endpoint=server.url, **options)
        return collect(lambda p: p | beam.Create(rows).with_output_types(object) | step)

    return run
