"""Launches a job through a Flex template. The template's launcher builds the graph, not this process."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from beam_llm.connectors.locations import in_catalog
from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.texts import read_text
from beam_llm.dataflow import checks
from beam_llm.dataflow.service import Service
from beam_llm.dataflow.templates import default_options, launch_request, read_template
from beam_llm.job.dataflow import check_job, derive_options, new_folder, new_job_name, write_to_folder
from beam_llm.job.dataflow_run import FOLDER_OPTION, DataflowRun
from beam_llm.job.handle import InferenceRun
from beam_llm.job.preflight import project_of
from beam_llm.job.spec import LAUNCH_OPTIONS, JobSpec
from beam_llm.tasks.several import naming_prompt


def launch_template(path: str, spec: JobSpec, beam_options: Mapping[str, Any]) -> InferenceRun:
    for location in filter(in_catalog, (spec.input_source, spec.output_table, spec.model_name)):
        raise ConfigurationError(
            f"template: its launcher does not get Unity Catalog's token, so it cannot look up {location}. "
            "Name where that is stored, or launch without a template."
        )
    check_job(spec, beam_options)
    service = Service.of(beam_options)
    service.sign_in()
    template = read_template(path)
    if template.metadata.streaming != spec.is_stream:
        needed = "streaming" if spec.is_stream else "batch"
        raise ConfigurationError(f"template: this input needs a {needed} template, and {path} is not one.")
    options = {name: getattr(spec, name) for name in spec.given(*JobSpec.model_fields)}
    options = {name: value for name, value in options.items() if name not in LAUNCH_OPTIONS}
    declared = {parameter.name for parameter in template.metadata.parameters}
    if unknown := [name for name in options if name not in declared]:
        raise ConfigurationError(
            f"{path} does not take {' or '.join(unknown)}. Leave it out, or if the template is older "
            "than this package, build it again."
        )

    beam_options = {**default_options(template), **beam_options}
    folder = new_folder(beam_options.get("temp_location"))
    if beam_options.get("update"):
        service.check_update(beam_options["job_name"])
    # The launcher repeats these, but its account may see less, and it takes minutes to start.
    derived, _ = derive_options(spec, None, beam_options)
    checks.enforce(project_of(spec, beam_options | derived, template.image), checks.FOR_LAUNCH)
    options = _upload_files(options, folder)
    where = dataclasses.asdict(service)
    passed = {"job_name": new_job_name(), **{n: v for n, v in beam_options.items() if n not in where}}
    job_id = service.launch_template(launch_request(path, {**options, FOLDER_OPTION: folder}, passed))
    return DataflowRun.launched(service, job_id, spec.printable(), folder)


def _upload_files(options: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """The options, with each local `_file` copied to where the launcher can read it."""
    uploaded = dict(options)
    for name, value in options.items():
        if name.endswith("_file") and value and storage.is_local(value):
            uploaded[name] = f"{folder}/{name}"
            write_to_folder(uploaded[name], f"{read_text(value, name)}\n")
    if prompts := options.get("prompts"):
        uploaded["prompts"] = {}
        for index, (name, own) in enumerate(prompts.items()):
            with naming_prompt(name):
                uploaded["prompts"][name] = _upload_files(own, f"{folder}/prompts/{index}")
    return uploaded
