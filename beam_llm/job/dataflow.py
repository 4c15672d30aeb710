"""Submits a job to Dataflow, after refusing what could only fail there."""

import dataclasses
import ipaddress
import json
import os
import re
import secrets
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
from apache_beam.runners.dataflow import DataflowRunner

from beam_llm.connectors.bigquery import is_bigquery
from beam_llm.connectors.locations import DELTA, stored_at
from beam_llm.connectors.pubsub_names import is_pubsub
from beam_llm.core import progress, storage
from beam_llm.core.beam_internals import job_exists_error
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import ModelOptions
from beam_llm.dataflow import checks
from beam_llm.dataflow.checks.image import PACKAGE_OPTIONS, image_in
from beam_llm.dataflow.service import Service
from beam_llm.dataflow.workers import without_gpus, worker_options
from beam_llm.job.dataflow_run import CONFIG, FOLDER_OPTION, REPORT, DataflowRun
from beam_llm.job.handle import InferenceRun
from beam_llm.job.preflight import project_of
from beam_llm.job.remote import BeamRun, CommittedRun, is_committed
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission
from beam_llm.models import ResolvedModel, resolve_model
from beam_llm.models.adapters import naming_adapter, resolve_adapter

_KEY_VARIABLES = ("BEAM_LLM_API_KEY", "OPENAI_API_KEY")
_AWS_SECRETS = ("aws_secret_access_key", "aws_session_token", "s3_secret_access_key", "s3_session_token")
_TOKEN_VARIABLES = frozenset({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})


class _RunOptions(PipelineOptions):
    """Declares our option to Beam, which otherwise warns that it discards it."""

    @classmethod
    def _add_argparse_args(cls, parser: Any) -> None:
        parser.add_argument(f"--{FOLDER_OPTION}")


def launch_on_dataflow(
    spec: JobSpec, beam_options: Mapping[str, Any], folder: str | None = None
) -> InferenceRun:
    """`folder` is the run's, if a template's caller has chosen it."""
    check_job(spec, beam_options)
    service = Service.of(beam_options)
    folder = folder or new_folder(beam_options.get("temp_location"))
    if problem := missing_image(spec, beam_options):
        raise ConfigurationError(problem)
    service.sign_in()
    model = None if spec.endpoint else _reachable_model(spec)
    derived, fleet = derive_options(spec, model, beam_options)
    options = {"job_name": new_job_name(), **beam_options, **derived}
    options |= {"runner": spec.runner, "region": service.region, FOLDER_OPTION: folder}
    _validate(options)
    if options.get("update"):
        service.check_update(options["job_name"])
    checks.enforce(
        project_of(spec, options), checks.FOR_WORKERS if only_describes(options) else checks.FOR_LAUNCH
    )

    submission = Submission.prepare(spec, options, f"{folder}/{REPORT}")
    if is_committed(submission):
        if not only_describes(options):
            return CommittedRun(submission, options["job_name"])
        # A template's launcher fails unless it leaves a job.
        submission = dataclasses.replace(submission, options=without_gpus(submission.options))
        derived, fleet = without_gpus(derived), dict.fromkeys(fleet, 0)
    config = {**submission.config, **fleet, "pipeline_options": derived}
    write_to_folder(f"{folder}/{CONFIG}", json.dumps(config))
    try:
        with service.explained("submit the job"):
            result = submission.submit()
    except (job_exists_error(), OSError) as error:  # The second, from staging the graph.
        raise ConfigurationError(f"cannot submit the job: {error}") from None
    if only_describes(options):
        return BeamRun(result, options["job_name"], config, None)
    run = DataflowRun.launched(service, result.job_id(), config, folder)
    run._job = submission.job
    return run


def derive_options(
    spec: JobSpec, model: ResolvedModel | None, beam_options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, int]]:
    return worker_options(spec, spec, model, beam_options, limit=spec.max_rows, streaming=spec.is_stream)


def only_describes(beam_options: Mapping[str, Any]) -> bool:
    """Whether Beam writes the job's description and starts nothing, as in a template's launcher."""
    return bool(beam_options.get("template_location") or beam_options.get("dry_run"))


def check_job(spec: JobSpec, beam_options: Mapping[str, Any]) -> None:
    """The checks that need no Google Cloud account."""
    if spec.input_source is not None and not isinstance(spec.input_source, str | os.PathLike):
        raise ConfigurationError(
            "input_source: a table in memory is for local jobs. Write it to gs://BUCKET/input.parquet, "
            "and give that."
        )
    for name in ("input_source", "output_table", "checkpoint_path", "report", "image_root"):
        location = os.fspath(getattr(spec, name) or "")
        if name in ("input_source", "output_table"):
            location = stored_at(location, writing=name == "output_table")
        path = location.removeprefix(DELTA)
        is_table = name in ("input_source", "output_table") and (is_bigquery(location) or is_pubsub(location))
        if location and not is_table and (storage.is_local(path) or path.startswith("file://")):
            nearest = f"{location.removesuffix(path)}gs://BUCKET/{os.path.basename(path.rstrip('/'))}"
            raise ConfigurationError(
                f'{name}: "{location}" is on this machine, which workers cannot reach. '
                f"Use a bucket, as in {nearest}."
            )
    if str(spec.input_source).startswith(storage.HUB_DATASETS):
        _check_public(str(spec.input_source))
    if not beam_options.get("aws_credentials_secret_manager"):
        for name in filter(beam_options.get, _AWS_SECRETS):
            progress.warn(
                f"{name} will be stored in the job, for any viewer to read. Put it in Secret Manager, "
                "and give Beam's option aws_credentials_secret_manager."
            )
    if not spec.endpoint:
        _check_not_local(spec.model_name)
        for name, location in (spec.adapters or {}).items():
            with naming_adapter(name):
                _check_not_local(location)
    for url in filter(_is_loopback, spec.endpoint or ()):
        raise ConfigurationError(
            f"endpoint: on a worker, {url} is the worker. Give an address that it can reach."
        )
    if (
        spec.endpoint
        and not spec.api_key_secret
        and (key := next(filter(os.environ.get, _KEY_VARIABLES), None))
    ):
        progress.warn(
            f"{key} is set on this machine, and does not reach the workers. If the endpoint needs a key, "
            "put it in Secret Manager and give api_key_secret."
        )
    for name in _TOKEN_VARIABLES.intersection(spec.env_vars or ()):
        raise ConfigurationError(
            f"env_vars: {name} would be stored in the job, for any viewer to read. Use hf_token_secret."
        )
    if spec.is_stream and spec.flex_start:
        raise ConfigurationError("flex_start is for batch jobs. Leave it out, or use a reservation.")
    if beam_options.get("update") and not beam_options.get("job_name"):
        raise ConfigurationError("update replaces a running job. Give that job's name in job_name.")
    worker_options(spec, spec, None, beam_options)


def new_folder(temp_location: str | None) -> str:
    """Where a run's configuration and report are kept, for whoever asks after it."""
    if not re.fullmatch(r"gs://[^/]+/.*", temp_location or ""):
        raise ConfigurationError(
            "Dataflow needs a folder in a bucket. Give Beam's option temp_location, as in gs://BUCKET/temp."
        )
    return f"{storage.absolute(str(temp_location))}/beam-llm-runs/{uuid.uuid4().hex}"


def write_to_folder(path: str, text: str) -> None:
    try:
        storage.write(path, text.encode())
    except Exception as error:  # Each file system has errors of its own.
        raise ConfigurationError(
            f"temp_location: cannot write {path} ({error}). Check the bucket's name and your roles."
        ) from None


def new_job_name() -> str:
    return f"beam-llm-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def missing_image(spec: JobSpec, beam_options: Mapping[str, Any]) -> str | None:
    """What to say if the workers would lack the software that the job needs."""
    if image_in(beam_options) or (spec.endpoint and any(map(beam_options.get, PACKAGE_OPTIONS))):
        return None
    lacks, other = ("this package", ", or its wheel in extra_packages") if spec.endpoint else ("vLLM", "")
    return (
        f"Dataflow's own worker image lacks {lacks}. Build the Dockerfile's target `worker` "
        f"(see docs/dataflow.md), and name it in Beam's option sdk_container_image{other}."
    )


def _check_public(url: str) -> None:
    from beam_llm.core.stores.hub import needs_token

    with storage.explained(f"read {url}"):
        if needs_token(url):
            raise ConfigurationError(
                f"input_source: {url} needs this machine's token, which workers do not get. "
                "Copy it to a bucket."
            )


def _reachable_model(spec: JobSpec) -> ResolvedModel:
    options = spec.group(ModelOptions)
    for name, location in (spec.adapters or {}).items():
        with naming_adapter(name):
            _check_reachable(resolve_adapter(location, options))
    _check_reachable(model := resolve_model(options))
    return model


def _check_reachable(model: ResolvedModel) -> None:
    _check_not_local(model.name, model.is_local)
    if model.source.needs_local_login():
        raise ConfigurationError(
            f'model_name: "{model.name}" needs this machine\'s token, which workers do not get. '
            "Copy the model with `beam-llm stage`, or for the Hub put the token in Secret Manager and give "
            "hf_token_secret."
        )


def _check_not_local(name: str, is_local: bool = False) -> None:
    if is_local or os.path.exists(name) or name.startswith(("/", ".", "~", "file://")):
        raise ConfigurationError(
            f'model_name: "{name}" is on this machine, which workers cannot reach. '
            f"Run `beam-llm stage {name} gs://BUCKET/model`, and give that folder."
        )


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _validate(options: Mapping[str, Any]) -> None:
    """Beam's own checks, which it would make only after the checkpoint had been written."""
    if problems := PipelineOptionsValidator(PipelineOptions([], **options), DataflowRunner()).validate():
        raise ConfigurationError("\n".join(problems))
