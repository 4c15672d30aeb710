"""The main program of a Flex template: it reads the launcher's flags, submits the job, and exits."""

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from beam_llm.cli import main as cli
from beam_llm.cli.flags import add_flags, options_of, with_underscores
from beam_llm.cli.terminal import escaped_output
from beam_llm.core import storage
from beam_llm.core.errors import BeamLLMError, ConfigurationError
from beam_llm.dataflow.guard import Guard
from beam_llm.job.dataflow import launch_on_dataflow
from beam_llm.job.dataflow_run import FOLDER_OPTION, REPORT
from beam_llm.job.run import parse_job
from beam_llm.job.spec import JobSpec

# A form sends the fields that were left blank too.
_BLANK = re.compile(r"--[\w-]+=")


def template_main(*, streaming: bool, arguments: Sequence[str] | None = None) -> int:
    """The exit status. Away from Dataflow's launcher, this is `beam-llm run`."""
    words = [
        word for word in (sys.argv[1:] if arguments is None else arguments) if not _BLANK.fullmatch(word)
    ]
    in_launcher = "FLEX_TEMPLATE_PYTHON_PY_FILE" in os.environ
    if not (in_launcher or any(word.startswith("--template_location") for word in words)):
        return cli.main(["run", *words])
    with escaped_output():
        return _launch(words, streaming)


def _launch(words: list[str], streaming: bool) -> int:
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    parser, folder = cli.Parser(allow_abbrev=False), None
    add_flags(parser, JobSpec, without=["config"])
    parser.add_argument(f"--{FOLDER_OPTION}", type=_run_folder, help=argparse.SUPPRESS)
    try:
        parsed, beam_flags = parser.parse_known_args(with_underscores(words, JobSpec))
        folder = getattr(parsed, FOLDER_OPTION)
        _submit(options_of(parsed, JobSpec), beam_flags, folder, streaming)
    except BeamLLMError as error:
        print(f"error: {error}", file=sys.stderr)
        if folder:
            _report(folder, error)
        return 2 if isinstance(error, ConfigurationError) else 1
    return 0


def _submit(options: dict[str, Any], beam_flags: list[str], folder: str | None, streaming: bool) -> None:
    spec, beam_options = parse_job(options, beam_flags)
    spec.refuse("template", "wait", because="inside a template")
    if spec.runner != "DataflowRunner" or not beam_options.get("template_location"):
        raise ConfigurationError("Dataflow sets a template's runner and template_location. Leave them out.")
    if spec.is_stream != streaming:
        other = "batch" if streaming else "streaming"
        raise ConfigurationError(f"input_source: this input needs the {other} template.")
    guard = Guard.from_environment()
    guard.check_options({name: getattr(spec, name) for name in options})
    guard.check_beam_options(beam_options)
    launch_on_dataflow(spec, {"sdk_container_image": guard.worker_image, **beam_options}, folder)


def _run_folder(path: str) -> str:
    if not path.startswith("gs://"):
        raise argparse.ArgumentTypeError("expected a gs:// folder")
    return path


def _report(folder: str, error: BeamLLMError) -> None:
    """Dataflow itself says only that the launcher failed."""
    kind = "configuration" if isinstance(error, ConfigurationError) else "job"
    report = {"status": "FAILED", "error": str(error), "error_kind": kind}
    with suppress(Exception):  # The launcher's log has the error too.
        storage.write(f"{folder}/{REPORT}", json.dumps(report).encode())
