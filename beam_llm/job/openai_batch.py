"""How a job reads an OpenAI batch file, and when it writes that API's result lines."""

import pyarrow as pa

from beam_llm.connectors.base import Sink
from beam_llm.connectors.files.formats import format_of
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import InputOptions
from beam_llm.job.spec import JobSpec

# Declared, since bodies differ from line to line and a sample would miss some of their fields.
_LINE = pa.schema({"custom_id": pa.string(), "method": pa.string(), "url": pa.string(), "body": pa.json_()})


def reading_options(spec: JobSpec) -> InputOptions:
    spec.refuse("input_schema", because="with an OpenAI batch file, whose columns are fixed")
    return spec.model_copy(update={"input_format": "jsonl", "input_schema": _LINE})


def with_result_lines(spec: JobSpec, sink: Sink) -> tuple[JobSpec, Sink]:
    """Unchanged unless the output is JSON Lines. Any other gets the usual rows."""
    from beam_llm.connectors.files.result_lines import ResultLinesSink  # These load Beam.
    from beam_llm.connectors.files.sink import FileSink

    if not (isinstance(sink, FileSink) and format_of(sink.name) == "jsonl"):
        return spec, sink
    if spec.merges:
        raise ConfigurationError(
            "result lines can be neither merged nor retried in place. With checkpoint_path, running the "
            "whole file again sends only the lines that have no answer. Or write to a table."
        )
    spec.refuse("output_column", "keep_columns", because="with result lines, whose fields are the API's")
    return spec.model_copy(update={"keep_columns": ("custom_id",)}), ResultLinesSink(sink.name)
