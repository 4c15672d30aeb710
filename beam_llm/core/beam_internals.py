"""Every use of Beam's private members. After an upgrade of Beam, this is the file to look at."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems
from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions

from beam_llm.core.errors import ConfigurationError

_TESTED_BEAM = "2.78"
_is_our_pipeline = ContextVar("is_our_pipeline", default=False)


@functools.cache
def check_beam() -> None:
    """Raises `ConfigurationError` if this Beam lacks a member without which a job would go wrong."""
    probe = beam.PCollection(None, windowing=(marker := object()))
    found = {
        "PCollection._windowing": getattr(probe, "_windowing", None) is marker,
        "PipelineOptions._add_argparse_args": hasattr(PipelineOptions, "_add_argparse_args"),
        "pipeline_options._BeamArgumentParser": hasattr(pipeline_options, "_BeamArgumentParser"),
        "FileSystems._pipeline_options": hasattr(FileSystems, "_pipeline_options"),
    }
    if missing := [name for name, is_there in found.items() if not is_there]:
        raise ConfigurationError(
            f"Apache Beam {beam.__version__} lacks {' and '.join(missing)}, which beam-llm needs. "
            f'Upgrade beam-llm, or install "apache-beam=={_TESTED_BEAM}.*".'
        )


@contextlib.contextmanager
def outside_ipython() -> Iterator[None]:
    """Keeps Interactive Beam away from the pipelines that this thread builds and runs.

    In a notebook it loads Beam's DataFrame API, which fails with pandas 3. Anywhere else, only asking
    whether this is a notebook imports IPython.
    """
    _wrap_ipython_hooks()
    token = _is_our_pipeline.set(True)
    try:
        yield
    finally:
        _is_our_pipeline.reset(token)


@functools.cache
def _wrap_ipython_hooks() -> None:
    def for_other_pipelines(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: not _is_our_pipeline.get() and hook(*arguments)

    for name in vars(beam.pipeline).keys() & {"alter_label_if_ipython", "is_in_ipython"}:
        setattr(beam.pipeline, name, for_other_pipelines(getattr(beam.pipeline, name)))


def restore_windowing(output: beam.PCollection, original: beam.PCollection) -> beam.PCollection:
    """Declares that elements are back in their windows, as `Reshuffle` does. `WindowInto` would redo them."""
    check_beam()
    output._windowing = original.windowing
    return output


def options_parser(on_error: Callable[[str], Any]) -> argparse.ArgumentParser:
    """A parser of all of Beam's flags."""
    check_beam()
    parser = pipeline_options._BeamArgumentParser(
        add_help=False, allow_abbrev=False, conflict_handler="resolve"
    )
    parser.error = on_error
    for group in PipelineOptions.__subclasses__():
        group._add_argparse_args(parser)
    return parser


def ensure_file_system_options() -> None:
    """Outside a pipeline there are none, and S3 and Azure then fail."""
    check_beam()
    if FileSystems._pipeline_options is None:
        FileSystems.set_options(PipelineOptions([]))


def file_system_options() -> PipelineOptions | None:
    """The running pipeline's, from which Beam's file systems take their credentials."""
    check_beam()
    return FileSystems._pipeline_options


def exit_stack(pipeline: beam.Pipeline) -> contextlib.ExitStack | None:
    """What `with Pipeline()` closes at its end, such as the servers that Beam itself starts."""
    return getattr(pipeline, "_extra_context", None)


def forget_metrics(result: Any) -> None:
    """A portable runner's result would otherwise give its first metrics for ever."""
    if type(result).__module__.endswith(".portable_runner"):
        result._metrics = None


def job_exists_error() -> type[Exception]:
    """What Dataflow's runner raises for a job name that is taken."""
    with contextlib.suppress(ImportError):
        from apache_beam.runners.dataflow.internal.apiclient import DataflowJobAlreadyExistsError

        return DataflowJobAlreadyExistsError
    return FileExistsError
