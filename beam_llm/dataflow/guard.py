"""What a template's caller may set. The rules are in the launcher's image, which callers cannot change."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from beam_llm.core.errors import ConfigurationError
from beam_llm.dataflow.workers import listed
from beam_llm.tasks.several import naming_prompt

ALLOW_VARIABLE = "BEAM_LLM_TEMPLATE_ALLOW"
IMAGE_VARIABLE = "BEAM_LLM_WORKER_IMAGE"

CODE_OPTIONS = ("output_formatter", "key_fn")
GUARDED = {
    "trust_remote_code": "runs the model's own code",
    "vllm_executable": "names a program to run",
    "vllm_server_kwargs": "can make vLLM load code",
    "env_vars": "can make the engine load code",
    "model_cache_dir": "chooses where on the workers files are written",
    "endpoint": "sends the workers' API key to a server of the caller's choice",
    "image_hosts": "makes the workers fetch from hosts of the caller's choice",
    "api_key_secret": "sends a secret that the workers can read to the endpoint",
}
# Beam has many options that install or run something, and gains more. So these are the ones that do not.
_HARMLESS_BEAM_OPTIONS = frozenset(
    """
    autoscaling_algorithm create_from_snapshot dataflow_kms_key dataflow_service_options
    default_sdk_harness_log_level disk_provisioned_iops disk_provisioned_throughput_mibps disk_size_gb
    disk_type element_processing_timeout_minutes enable_hot_key_logging enable_streaming_engine experiments
    flexrs_goal job_name labels machine_type max_num_workers min_cpu_platform network no_wait_until_finish
    num_workers number_of_worker_harness_threads project region service_account_email staging_location
    streaming subnetwork temp_location template_location transform_name_mapping update use_public_ips
    worker_region worker_zone zone
    """.split()  # noqa: SIM905
)
_NAMES_CODE = re.compile(r"[^=]*(image|container|jar|package|binary|plugin)[^=]*=", re.IGNORECASE)


@dataclass(frozen=True)
class Guard:
    options: frozenset[str]
    """Those that the caller may set to anything."""
    folders: tuple[str, ...]
    """Where the caller may pick code from. Each ends in a slash."""
    worker_image: str | None

    @classmethod
    def from_environment(cls) -> Self:
        words = os.environ.get(ALLOW_VARIABLE, "").replace(",", " ").split()
        return cls(
            frozenset(word for word in words if "/" not in word),
            tuple(f"{word.rstrip('/')}/" for word in words if "/" in word),
            os.environ.get(IMAGE_VARIABLE) or None,
        )

    def check_options(self, options: Mapping[str, Any]) -> None:
        """`options` are the job's that the caller set, validated."""
        for prompt, own in (options.get("prompts") or {}).items():
            with naming_prompt(prompt):
                self.check_options(own)
        for name, value in options.items():
            if name in self.options or not value:
                continue
            if name in GUARDED:
                raise _refusal(name, GUARDED[name], name)
            if name in CODE_OPTIONS and not self._is_trusted_code(str(value)):
                trusted = ", ".join(self.folders) or "none"
                raise _refusal(name, f"runs code from outside the trusted folders ({trusted})", "its folder")
            if name.endswith("_file") and not (value.startswith("gs://") or self._is_trusted(value)):
                raise ConfigurationError(f"{name}: a template reads it from a bucket. Give a gs:// file.")

    def check_beam_options(self, beam_options: Mapping[str, Any]) -> None:
        for name, value in beam_options.items():
            is_own_image = name == "sdk_container_image" and value == self.worker_image
            if name in self.options or is_own_image:
                continue
            if name not in _HARMLESS_BEAM_OPTIONS:
                raise _refusal(name, "may change what code the job runs", name)
            if name in ("experiments", "dataflow_service_options"):
                for each in filter(_NAMES_CODE.match, listed(value)):
                    raise _refusal(f"{name} {each.partition('=')[0]}", "may change what code runs", name)

    def _is_trusted_code(self, reference: str) -> bool:
        """`module:name` is never trusted, since it reaches every function of every installed library."""
        path = reference if reference.endswith(".py") else reference.rpartition(":")[0]
        # A dotted name would reach whatever the file imports.
        name = reference.removeprefix(path).removeprefix(":")
        return path.endswith(".py") and self._is_trusted(path) and (not name or name.isidentifier())

    def _is_trusted(self, path: str) -> bool:
        return path.startswith(self.folders) and ".." not in path.split("/")


def _refusal(name: str, danger: str, cure: str) -> ConfigurationError:
    return ConfigurationError(
        f"this template does not allow {name}, which {danger}. Leave it out, or have the template's "
        f"builder add {cure} to the launcher image's build argument ALLOW."
    )
