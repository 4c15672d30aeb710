"""`run_inference`: a whole job from one call."""

import copy
import logging
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.job.handle import InferenceRun
from beam_llm.job.local import PREFIX, LocalRun, launch_local
from beam_llm.job.spec import NO_OUTPUT, JobSpec

_LOGGER = logging.getLogger("beam_llm")


def run_inference(
    input_source: Any = None,
    model_name: str | None = None,
    output_table: Any = None,
    *,
    pipeline_options: Any = None,
    **options: Any,
) -> InferenceRun:
    """Answers every row of a table, and commits the result all at once.

    Args:
        input_source: Files (a path or glob), `delta:PATH`, `project:dataset.table`, a Pub/Sub
            subscription, or for a local job a pandas, Arrow, Polars or Spark table.
        model_name: A Hugging Face id, a local or `gs://` folder, or `models:/name`.
        output_table: A location, named as the input is. Without one, a local job keeps its rows for
            the run's `to_pandas`, `to_polars` and `to_arrow`.
        pipeline_options: Beam's own options, as `PipelineOptions`, a mapping or a list of flags.
        **options: See docs/options.md.

    Raises:
        ConfigurationError: Something is wrong with an option, the input, the output or the model.
        JobError: The job was waited for, and failed.
    """
    # The frame is paired with its answers later, and the caller may change it meanwhile.
    is_frame = any(kind.__module__.startswith(("pandas", "polars")) for kind in type(input_source).__mro__)
    named = {
        "input_source": copy.copy(input_source) if is_frame else input_source,
        "model_name": model_name,
        "output_table": NO_OUTPUT if output_table is None else output_table,
    }
    spec, beam_options = parse_job({**named, **options}, pipeline_options)
    wait = spec.is_local if spec.wait is None else spec.wait
    run = launch(spec, beam_options, detach=not wait)
    run._frame, run._beam_options = spec.input_source if is_frame else None, beam_options
    if wait:
        try:
            run.get_result()
        except KeyboardInterrupt:
            if spec.is_local:
                run.cancel()
            raise
    return run


def parse_job(options: dict[str, Any], pipeline_options: Any) -> tuple[JobSpec, dict[str, Any]]:
    """Our options and Beam's. The runner may be named in either."""
    unknown = [name for name in options if name not in JobSpec.model_fields]
    if not (pipeline_options or unknown):
        return JobSpec.parse(**options), {}
    from beam_llm.job.beam_options import beam_option_names, configure_file_systems, read_beam_options

    for name in beam_option_names().intersection(unknown):
        raise ConfigurationError(f'"{name}" is one of Beam\'s options. Put it in pipeline_options.')
    beam_options = read_beam_options(pipeline_options, list(JobSpec.model_fields))
    runner = beam_options.pop("runner", None)
    configure_file_systems(beam_options)
    return JobSpec.parse(**{**options, "runner": options.get("runner") or runner}), beam_options


def launch(spec: JobSpec, beam_options: dict[str, Any], *, detach: bool) -> InferenceRun:
    """Checks the job and starts it. A local one ends with this process unless it is detached."""
    spec = spec.model_copy(update={"wait": not detach})
    # Each runner's module is imported only when it is used, since they are slow to load.
    if spec.template:
        from beam_llm.job.template import launch_template

        run = launch_template(spec.template, spec, beam_options)
    elif spec.is_on_dataflow:
        from beam_llm.job.dataflow import launch_on_dataflow

        run = launch_on_dataflow(spec, beam_options)
    elif spec.is_local and not spec.is_stream:
        run = launch_local(spec, beam_options, detach)
    else:
        from beam_llm.job.remote import launch_on_beam

        run = launch_on_beam(spec, beam_options)
    checkpoint = run.config.get("checkpoint_path")
    _LOGGER.info(
        "Started job %s%s", run.job_id, f", with its checkpoint in {checkpoint}" if checkpoint else ""
    )
    return run


def attach(job_id: str, beam_options: dict[str, Any]) -> InferenceRun:
    """A local or Dataflow job that another process launched."""
    if job_id.startswith(PREFIX):
        if beam_options:
            raise ConfigurationError(f"{' and '.join(beam_options)} would do nothing for a local job.")
        return LocalRun.attach(job_id)
    from beam_llm.job.dataflow_run import DataflowRun

    return DataflowRun.attach(job_id, beam_options)
