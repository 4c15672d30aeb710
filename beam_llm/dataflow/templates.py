"""Flex templates as the service takes them: the file in a bucket, and a request to launch it."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from google.cloud import dataflow_v1beta3 as api
from google.protobuf.json_format import ParseError

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.texts import read_text
from beam_llm.dataflow.workers import listed

# Beam's options that the service must know before the launcher runs, by their names in its environment.
_ENVIRONMENT = {
    "temp_location": "temp_location",
    "staging_location": "staging_location",
    "service_account_email": "service_account_email",
    "network": "network",
    "subnetwork": "subnetwork",
    "worker_region": "worker_region",
    "worker_zone": "worker_zone",
    "dataflow_kms_key": "kms_key_name",
    "sdk_container_image": "sdk_container_image",
    "machine_type": "machine_type",
    "num_workers": "num_workers",
    "max_num_workers": "max_workers",
    "disk_size_gb": "disk_size_gb",
    "enable_streaming_engine": "enable_streaming_engine",
}


def write_template(path: str, image: str, metadata: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """`defaults` are Beam's options for every launch that does not set them."""
    if not path.startswith("gs://"):
        raise ConfigurationError(f'a template is a file in a bucket, and "{path}" is not. Give a gs:// path.')
    environment, others = _split_environment(defaults)
    if others:
        raise ConfigurationError(f"a template cannot hold {' or '.join(others)}. Give it at each launch.")
    template = api.ContainerSpec(
        image=image,
        sdk_info={"language": "PYTHON"},
        metadata=api.TemplateMetadata.from_json(json.dumps(metadata)),
        default_environment=environment,
    )
    try:
        storage.write(path, f"{json.dumps(as_json(template), indent=2)}\n".encode(), private=False)
    except Exception as error:  # Each file system has errors of its own.
        raise ConfigurationError(f"cannot write {path} ({error}). Check the bucket and your roles.") from None


def read_template(path: str) -> api.ContainerSpec:
    try:
        template = api.ContainerSpec.from_json(read_text(path, "template"), ignore_unknown_fields=True)
    except ParseError:
        template = api.ContainerSpec()
    if not template.image:
        raise ConfigurationError(f"template: {path} is not a Flex template. See `beam-llm template build`.")
    return template


def default_options(template: api.ContainerSpec) -> dict[str, Any]:
    """The template's defaults as Beam's options, without its experiments and labels."""
    environment = template.default_environment
    options = {name: value for name, field in _ENVIRONMENT.items() if (value := getattr(environment, field))}
    if environment.ip_configuration == api.WorkerIPAddressConfiguration.WORKER_IP_PRIVATE:
        options["use_public_ips"] = False
    return options


def launch_request(path: str, options: Mapping[str, Any], beam_options: Mapping[str, Any]) -> Any:
    """`beam_options` has a `job_name`, and none of the options that say where the service is."""
    environment, others = _split_environment(beam_options)
    job = {
        "job_name": others.pop("job_name"),
        "update": bool(others.pop("update", False)),
        "transform_name_mappings": others.pop("transform_name_mapping", None),
    }
    # As parameters, the service takes only the names that the template declares.
    environment.additional_pipeline_options = [
        f"{name}={_as_text(name, each)}"
        for name, value in others.items()
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    return api.LaunchFlexTemplateParameter(
        **job,
        container_spec_gcs_path=path,
        environment=environment,
        parameters={name: _as_text(name, value) for name, value in options.items()},
    )


def _split_environment(beam_options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A template's environment, and the options that have no place in it."""
    others = {name: value for name, value in beam_options.items() if value is not None}
    fields = {field: others.pop(name) for name, field in _ENVIRONMENT.items() if name in others}
    if "temp_location" in fields:  # Or Dataflow stages in a bucket of its own, where workers have no role.
        fields.setdefault("staging_location", f"{fields['temp_location'].rstrip('/')}/staging")
    fields["additional_experiments"] = [
        each for name in ("experiments", "dataflow_service_options") for each in listed(others.pop(name, ()))
    ]
    fields["additional_user_labels"] = _labels(others.pop("labels", ()))
    if "use_public_ips" in others:
        fields["ip_configuration"] = (
            "WORKER_IP_PUBLIC" if others.pop("use_public_ips") else "WORKER_IP_PRIVATE"
        )
    return api.FlexTemplateRuntimeEnvironment(**fields), others


def as_json(message: Any) -> dict[str, Any]:
    text = type(message).to_json(
        message, use_integers_for_enums=False, always_print_fields_with_no_presence=False
    )
    return dict(json.loads(text))


def _labels(given: Any) -> dict[str, str]:
    """Beam takes a mapping, or texts that are each `name=value` or a mapping."""
    if isinstance(given, Mapping):
        return dict(given)
    labels: dict[str, str] = {}
    for text in listed(given):
        labels.update(ast.literal_eval(text) if "{" in text else [text.partition("=")[::2]])
    return labels


def _as_text(name: str, value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except TypeError:
        raise ConfigurationError(
            f"{name}: a template takes only text and JSON, not Python objects. Write a schema as DDL or "
            "JSON Schema, and a function as gs://folder/file.py:name."
        ) from None
