"""`beam-llm doctor`: what this machine has, and the command that fixes each fault."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.findings import Finding
from beam_llm.core.paths import cache_home
from beam_llm.engine import hardware
from beam_llm.engine.locate import find_vllm, installed_version, is_cpu_build

_GIB = 2**30
_MIN_SHARED_MEMORY = _GIB // 2  # vLLM's queues between its processes take 400 MiB.
_MIN_DISK = 10 * _GIB
_MIN_DRIVER = {"12": 525, "13": 580}
_INSTALL_FOR_GPU = 'pip install ".[gpu]"  # in a clone of beam-llm'


def examine() -> Iterator[Finding]:
    """Looks only at this machine: it asks no service, so it is quick and works offline."""
    gpus = hardware.gpus()
    yield Finding("beam-llm", f"{version('beam-llm')}, on Beam {version('apache-beam')}")
    for gpu in gpus:
        yield Finding(
            f"GPU {gpu.device}", f"{gpu.name}, {gpu.memory_mib / 1024:.0f} GiB, capability {gpu.capability}"
        )
    if not gpus:
        yield Finding("GPUs", "none, and so no driver")
    yield from _engine(gpus)
    yield _space(
        "shared memory",
        Path("/dev/shm"),
        _MIN_SHARED_MEMORY,
        "mount -o remount,size=2g /dev/shm  # or docker run --shm-size=2g",
    )
    yield _space("disk", cache_home(), _MIN_DISK, "export BEAM_LLM_HOME=/a/larger/disk")
    yield from _credentials()


def _engine(gpus: Sequence[hardware.Gpu]) -> Iterator[Finding]:
    install = _INSTALL_FOR_GPU if gpus else "beam-llm engine install"
    try:
        program = find_vllm()
    except ConfigurationError as error:
        cure = "unset BEAM_LLM_VLLM" if os.environ.get("BEAM_LLM_VLLM") else install
        yield Finding("vLLM", str(error).partition(". ")[0], cure, is_fault=True)
        return
    found = f"{installed_version(program, 'vllm') or 'an unknown version'} at {program}"
    cuda = _cuda_version(program)
    if gpus and is_cpu_build(program):
        yield Finding("vLLM", f"{found}, which cannot use the GPU", install, is_fault=True)
    elif cuda and not gpus:
        installed = shlex.quote(f"{cache_home()}/engine/bin/vllm")
        cure = f"{install} && export BEAM_LLM_VLLM={installed}"
        yield Finding("vLLM", f"{found}, which needs a GPU", cure, is_fault=True)
    else:
        yield Finding("vLLM", found)
    yield Finding(
        "torch", f"{installed_version(program, 'torch') or 'an unknown version'}, CUDA {cuda or 'none'}"
    )
    if gpus:
        driver, needed = gpus[0].driver, _MIN_DRIVER.get((cuda or "").partition(".")[0], 0)
        major = driver.partition(".")[0]
        if (
            major.isdigit()
            and int(major) < needed
            and os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY") != "1"
        ):
            cure = f"export VLLM_ENABLE_CUDA_COMPATIBILITY=1  # or install driver {needed} or later"
            yield Finding("driver", f"{driver}, too old for CUDA {cuda}", cure, is_fault=True)
        else:
            yield Finding("driver", driver)


def _cuda_version(program: Path) -> str | None:
    for file in program.resolve().parent.parent.glob("lib*/python*/*-packages/torch/version.py"):
        if match := re.search(r"^cuda\b.*['\"]([\d.]+)['\"]", file.read_text(), re.MULTILINE):
            return match[1]
    return None


def _space(subject: str, path: Path, needed: int, cure: str) -> Finding:
    free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
    return Finding(
        subject, f"{free / _GIB:.1f} GiB free in {path}", cure if free < needed else None, free < needed
    )


def _credentials() -> Iterator[Finding]:
    from huggingface_hub import get_token

    login = "gcloud auth application-default login"
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud")
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    file = Path(named or gcloud / "application_default_credentials.json")
    if file.exists():
        yield Finding("Google Cloud", f"credentials in {file}")
    elif named:
        cure = f"unset GOOGLE_APPLICATION_CREDENTIALS && {login}"
        yield Finding("Google Cloud", f"{named} does not exist", cure, is_fault=True)
    else:
        yield Finding(
            "Google Cloud", "no credentials file; needed for gs:// and BigQuery, except on a Google VM", login
        )
    if get_token():
        yield Finding("Hugging Face", "a token is set")
    else:
        yield Finding("Hugging Face", "no token; needed for gated models only", "hf auth login")
