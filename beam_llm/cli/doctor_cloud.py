"""`beam-llm doctor --runner DataflowRunner`: whether a project can run a job."""

from collections.abc import Iterator, Sequence
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.findings import Finding
from beam_llm.dataflow import checks
from beam_llm.dataflow.checks.image import build_command
from beam_llm.dataflow.templates import default_options, read_template
from beam_llm.job.dataflow import check_job, derive_options, missing_image, new_folder
from beam_llm.job.preflight import project_of
from beam_llm.job.run import parse_job

# The tables and the model may be left out. This stands for one in Cloud Storage, and names no bucket.
_UNNAMED = "gs:///unnamed"


def examine_project(options: dict[str, Any], beam_flags: Sequence[str]) -> Iterator[Finding]:
    """Takes the flags of `beam-llm run`. It changes nothing, and opens neither the tables nor the model."""
    required = ["model_name", "output_table", *([] if "input_query" in options else ["input_source"])]
    spec, beam_options = parse_job(dict.fromkeys(required, _UNNAMED) | options, beam_flags)
    if not spec.is_on_dataflow:
        raise ConfigurationError(
            "doctor takes a job's flags only with --runner DataflowRunner or --template."
        )
    check_job(spec, beam_options)
    launcher_image = None
    if spec.template:
        template = read_template(spec.template)
        beam_options, launcher_image = {**default_options(template), **beam_options}, template.image
    new_folder(beam_options.get("temp_location"))
    project = project_of(spec, beam_options | derive_options(spec, None, beam_options)[0], launcher_image)
    if not spec.template and (problem := missing_image(spec, beam_options)):
        yield Finding("image", problem, build_command(project, ""), is_fault=True)
    yield from checks.examine(project, checks.ALL)
