"""Completes each line of a text file, and appends `prompt` and `completion` to a BigQuery table.

    python pipelines/text_to_bigquery.py --input gs://my-bucket/prompts.txt \
        --model_gcs_path gs://my-bucket/models/gemma --output_table my-project:llm.completions \
        --temp_location gs://my-bucket/temp

This is a plain `RunInference` pipeline, to copy and change. Other flags are Beam's, and docs/dataflow.md
has those for GPU workers. A prompt that fails gets a null completion, and the log says why.
"""

import argparse
import logging
from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference.base import PredictionResult
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

import beam_llm


def to_table_row(result: PredictionResult) -> dict[str, Any]:
    if isinstance(result.inference, beam_llm.Failure):
        logging.warning("No completion for %.60r: %s", result.example, result.inference.error)
        return {"prompt": result.example, "completion": None}
    return {"prompt": result.example, "completion": result.inference.choices[0].text}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--input", required=True, help="A UTF-8 text file with one prompt on each line.")
    parser.add_argument("--model_gcs_path", required=True, help="The model's folder.")
    parser.add_argument("--output_table", required=True, help="As project:dataset.table.")
    parser.add_argument("--temp_location", required=True, help="A gs:// folder for BigQuery's load files.")
    parser.add_argument("--max_new_tokens", type=int, default=512, help="The most tokens in a completion.")
    parser.add_argument("--endpoint", help="A running server to use, in place of one on each worker.")
    flags, beam_flags = parser.parse_known_args(arguments)

    options = PipelineOptions(beam_flags, temp_location=flags.temp_location)
    # Beam's default runner would first try to download Prism.
    runner = options.view_as(StandardOptions).runner or "FnApiRunner"
    complete = beam_llm.PrefixAwareRunInference(
        beam_llm.CompletionsModelHandler(flags.model_gcs_path, endpoint=flags.endpoint),
        inference_args={"max_tokens": flags.max_new_tokens, "temperature": 0},
    )
    with beam.Pipeline(runner, options) as pipeline:
        _ = (
            pipeline
            | "Read" >> beam.io.ReadFromText(flags.input)
            | "DropByteOrderMark" >> beam.Map(lambda line: line.removeprefix("\ufeff"))
            | "SkipBlankLines" >> beam.Filter(lambda line: line.strip())
            | "Complete" >> complete
            | "ToTableRows" >> beam.Map(to_table_row)
            | "Append"
            >> beam.io.WriteToBigQuery(
                flags.output_table,
                schema="prompt:STRING,completion:STRING",
                method=beam.io.WriteToBigQuery.Method.FILE_LOADS,
                write_disposition=beam.io.BigQueryDisposition.WRITE_APPEND,
            )
        )


if __name__ == "__main__":
    main()
