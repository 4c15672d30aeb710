"""Checks of an image, through the registry's own API. Google's token goes to Google's registries only."""

import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam
from google.api_core.exceptions import NotFound

from beam_llm import __version__
from beam_llm.core.findings import Finding
from beam_llm.dataflow.checks.project import Project
from beam_llm.dataflow.workers import accelerator_fields

PACKAGE_OPTIONS = ("setup_file", "extra_packages", "requirements_file")
_REFERENCE = re.compile(
    r"(?:(?P<host>[\w.-]+(?::\d+)?)/)?(?P<path>[a-z0-9][a-z0-9._/-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_GOOGLE_HOST = re.compile(r"[a-z0-9-]+-docker\.pkg\.dev|([a-z]+\.)?gcr\.io")
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)


def image_in(beam_options: Mapping[str, Any]) -> str | None:
    return beam_options.get("sdk_container_image") or beam_options.get("worker_harness_container_image")


def worker_image(project: Project) -> Iterator[Finding]:
    """With a template, the launcher's image. The launcher then checks the worker's."""
    if not (image := project.launcher_image or image_in(project.options)):
        return
    build = build_command(project, image)
    if not (parts := _REFERENCE.fullmatch(image)):
        yield Finding("image", f'"{image}" is not HOST/PATH:TAG', build, is_fault=True)
        return
    if not _GOOGLE_HOST.fullmatch(parts["host"] or ""):
        yield Finding("image", f"not checked: {image} is not in Artifact Registry", is_certain=False)
        return
    try:
        config = _config(project, parts)
    except NotFound:
        yield Finding("image", f"{image} does not exist", build, is_fault=True)
        return
    if accelerator_fields(project.options) and config.get("architecture") != "amd64":
        found = f"{image} is for {config.get('architecture')}, and GPU workers are amd64"
        yield Finding("image", found, build, is_fault=True)
    elif project.launcher_image:
        yield Finding("image", image)
    else:
        yield _versions(project, image, (config.get("config") or {}).get("Labels") or {})


def _config(project: Project, parts: re.Match[str]) -> Any:
    root = f"https://{parts['host']}/v2/{parts['path']}"
    manifest = project.call(
        f"{root}/manifests/{parts['digest'] or parts['tag'] or 'latest'}", None, _MANIFESTS
    )
    if platforms := manifest.get("manifests"):
        chosen = max(platforms, key=lambda each: each.get("platform", {}).get("architecture") == "amd64")
        manifest = project.call(f"{root}/manifests/{chosen['digest']}", None, _MANIFESTS)
    return project.call(f"{root}/blobs/{manifest['config']['digest']}", None, "*/*")


def own_versions() -> dict[str, str]:
    """By the names of the worker image's labels."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {
        "beam-llm.version": __version__,
        "beam-llm.beam": beam.__version__,
        "beam-llm.python": python,
    }


def _versions(project: Project, image: str, labels: Mapping[str, str]) -> Finding:
    ours = own_versions()
    if not ours.keys() <= labels.keys():
        found = f"not checked: {image} has no labels that give its versions"
        return Finding("image", found, build_command(project, image), is_certain=False)
    describe = "beam-llm {}, Beam {} and Python {}".format
    found = f"{image} has {describe(*map(labels.get, ours))}"
    if not (different := {name for name in ours if labels[name] != ours[name]}):
        return Finding("image", found)
    if different == {"beam-llm.version"}:
        cure = build_command(project, image)
    else:
        python, pinned = labels["beam-llm.python"], f"apache-beam=={labels['beam-llm.beam']}"
        cure = f"uv venv --python {shlex.quote(python)} && uv pip install . {shlex.quote(pinned)}"
    # These options install packages over the image's.
    is_certain = not any(map(project.options.get, (*PACKAGE_OPTIONS, "sdk_location")))
    return Finding(
        "image", f"{found}, but this launch has {describe(*ours.values())}", cure, True, is_certain
    )


def build_command(project: Project, image: str) -> str:
    parts = _REFERENCE.fullmatch(image)
    repository = (parts and image.partition("@")[0].rpartition("/")[0]) or "REPOSITORY"
    substitutions = f"_REPOSITORY={repository},_TAG={(parts and parts['tag']) or 'latest'}"
    return project.gcloud("builds submit", region=project.service.region, substitutions=substitutions)
