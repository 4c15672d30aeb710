"""The one way from options to a graph. Every runner and the templates' launcher take it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from beam_llm.core.beam_internals import check_beam, outside_ipython
from beam_llm.job.spec import JobSpec


@dataclass(frozen=True)
class Submission:
    """A job that has passed its launch checks."""

    job: Any
    """A `BatchJob` or a `StreamJob`."""
    options: dict[str, Any]
    """Beam's."""
    config: dict[str, Any]
    """Ours, as the run's handle shows them."""

    @classmethod
    def prepare(
        cls, spec: JobSpec, options: Mapping[str, Any], report_path: str, local_folder: str | None = None
    ) -> Self:
        """Raises `ConfigurationError`. `report_path` is where the run's handle will look for the report."""
        check_beam()
        if not spec.is_local:
            spec.refuse("keep_engine_secs", because="on a remote runner, whose workers end with the job")
        if spec.is_stream:
            from beam_llm.job.stream import prepare_stream, stream_options

            options = stream_options(spec, options)
            return cls(prepare_stream(spec, options), options, spec.printable())
        from beam_llm.job.prepare import prepare_batch

        job = prepare_batch(spec, options, report_path, local_folder)
        config = {**spec.printable(), "checkpoint_path": job.commit.checkpoint.root}
        return cls(job, {**options, **({"direct_num_workers": job.threads} if job.threads else {})}, config)

    def submit(self) -> Any:
        """Beam's result. The local batch runner gives it only when the job has ended."""
        pipeline = beam.Pipeline(options=PipelineOptions([], **self.options))
        with outside_ipython():
            self.job.build(pipeline)
            return pipeline.run()
