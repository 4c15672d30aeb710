"""What this machine can run a model on."""

import math
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Where Dataflow mounts the driver.
_DRIVER_PROGRAMS = "/usr/local/nvidia/bin"
SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Gpu:
    device: str
    """How CUDA_VISIBLE_DEVICES names it."""
    name: str = "unknown"
    memory_mib: int = 0
    capability: float = 0.0
    driver: str = "unknown"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 8.9


def gpus(visible: str | None = None) -> list[Gpu]:
    """The NVIDIA GPUs among `visible`, by default those that this process may use."""
    found = _query_driver()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if visible is None else visible
    if visible is None or not found:
        return list(found.values())
    chosen = []
    for device in filter(None, map(str.strip, visible.split(","))):
        matches = [gpu for uuid, gpu in found.items() if device == gpu.device or uuid.startswith(device)]
        if matches:
            chosen.append(matches[0])
        elif device.startswith("MIG-"):
            chosen.append(Gpu(device))
        else:
            break  # As CUDA does, which is how "-1" hides them all.
    return chosen


def free_shared_memory() -> float:
    """In bytes. Without /dev/shm there is no limit that can be seen."""
    return shutil.disk_usage(SHARED_MEMORY).free if os.path.isdir(SHARED_MEMORY) else math.inf


def cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 weights run several times slower than float32."""
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())


def _query_driver() -> dict[str, Gpu]:
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_DRIVER_PROGRAMS)
    if program is None:
        return {}
    fields = "uuid,index,name,memory.total,compute_cap,driver_version"
    result = subprocess.run(
        [program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"],
        capture_output=True,
        text=True,
        check=False,
    )
    found = {}
    for line in result.stdout.splitlines() if result.returncode == 0 else []:
        uuid, index, name, memory, capability, driver = map(str.strip, line.split(","))
        found[uuid] = Gpu(index, name, int(_number(memory)), _number(capability), driver)
    return found


def _number(text: str) -> float:
    """The driver prints "[N/A]" for what it does not know."""
    return float(text) if text[:1].isdigit() else 0.0
