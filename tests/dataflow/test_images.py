"""What can be known of the images without building them."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

import beam_llm
from beam_llm.dataflow.checks.image import own_versions
from beam_llm.dataflow.guard import ALLOW_VARIABLE, IMAGE_VARIABLE
from beam_llm.engine import install
from tests.support import discovery

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\S+)\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))
LOCK = dict(line.split("==") for line in (ROOT / "docker/requirements.lock").read_text().splitlines())


def test_the_dockerfile_passes_hadolint():
    hadolint = Path(sys.executable).with_name("hadolint")
    result = subprocess.run([hadolint, "Dockerfile"], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_lock_meets_the_package_and_matches_the_image_and_the_tested_engine():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for needed in map(Requirement, project["dependencies"] + extras["gpu"] + extras["mlflow"]):
        assert LOCK[needed.name.lower()] in needed.specifier
    assert f"ARG BEAM_VERSION={LOCK['apache-beam']}\n" in DOCKERFILE
    assert (LOCK["vllm"], f"torch=={LOCK['torch']}+cpu") == (install.VERSION, install.TORCH)


def test_both_images_take_the_lock_and_only_the_worker_has_gpu_software():
    assert all("--constraints requirements.lock" in STAGES[name] for name in ("launcher", "worker"))
    assert ("--extra gpu" in STAGES["worker"], "--extra gpu" in STAGES["launcher"]) == (True, False)
    assert all(f"{variable}=" in STAGES["launcher"] for variable in (ALLOW_VARIABLE, IMAGE_VARIABLE))


def test_the_worker_has_its_kernels_and_the_labels_that_a_launch_reads():
    assert "flashinfer-python" in LOCK and "-m flashinfer download-kernels" in STAGES["worker"]
    labels = dict(each.split("=") for each in re.search("^LABEL (.*)", STAGES["worker"], re.M)[1].split())
    assert labels.keys() == own_versions().keys()
    assert list(labels.values()) == [beam_llm.__version__, "${BEAM_VERSION}", "${PYTHON_VERSION}"]
    assert all(f"ARG {name}\n" in STAGES["worker"] for name in ("BEAM_VERSION", "PYTHON_VERSION"))


def test_cloud_build_takes_the_file_and_no_quota_is_needed_for_its_machine():
    build = yaml.safe_load((ROOT / "cloudbuild.yaml").read_text())
    discovery.check_value("cloudbuild", {"$ref": "Build"}, build, "cloudbuild.yaml")
    assert "machineType" not in build["options"]


def test_all_that_is_copied_exists_and_is_sent_to_the_builder():
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = [
        path
        for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE)
        for path in line.split()
    ]
    assert "beam_llm" in copied
    assert [path for path in copied if not ((ROOT / path).exists() and path.split("/")[0] in sent)] == []


def test_cloud_build_uses_the_dockerfiles_own_names_and_pushes_what_it_builds():
    build, tags = yaml.safe_load((ROOT / "cloudbuild.yaml").read_text()), []
    for step in build["steps"]:
        flags = [word.removeprefix("--").split("=", 2) for word in step["args"] if word.startswith("--")]
        (stage,) = [STAGES[flag[1]] for flag in flags if flag[0] == "target"]
        arguments = dict(flag[1:] for flag in flags if flag[0] == "build-arg")
        assert all(f"ARG {name}=" in stage for name in arguments)
        assert (ROOT / f"pipelines/{arguments.get('KIND', 'batch')}_inference.py").exists()
        tags += [flag[1] for flag in flags if flag[0] == "tag"]
    assert tags == build["images"]


@pytest.mark.parametrize(
    ("smi", "expected"),
    [
        ("echo 535.261.03; echo 535.261.03", "1 /usr/local/cuda/compat:/driver --id=a b"),
        ("echo 580.82.07", " /driver --id=a b"),
        ("echo NVIDIA-SMI has failed; exit 9", " /driver --id=a b"),
    ],
)
def test_cuda_compatibility_is_on_only_for_an_old_driver(smi, expected, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    boot = ["sh", "-c", 'echo "$VLLM_ENABLE_CUDA_COMPATIBILITY $LD_LIBRARY_PATH $1"', "boot", "--id=a b"]
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "LD_LIBRARY_PATH": "/driver"}
    shown = subprocess.check_output(["sh", ROOT / "docker/with-driver.sh", *boot], env=environment, text=True)
    assert shown == f"{expected}\n"
