"""Runs the peers that embed vLLM, in their own environment, with the engine flags of our server.

Each module of `MODULES` has a context manager `start(flags, warm_up_path)`. It yields a function of
(arm, input path, output path) that answers the file from an empty cache and returns its `Figures`.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.arms import ROOT, check_rows

PYTHON = ROOT / ".venv-peers/bin/python"
MODULES = {
    "sorted": "llm_generate",
    "generate": "llm_generate",
    "run-batch": "run_batch",
    "ray": "ray_data",
    "daft": "daft_buckets",
}
_ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "DO_NOT_TRACK": "1",
    "DAFT_ANALYTICS_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then binds to loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class Figures(NamedTuple):
    seconds: float
    computed: int
    block_size: int


def run_peer(module, jobs, warm_up_path, flags, environment):
    """Yields the `Figures` of each (arm, input path) of `jobs`, as they come from one process."""
    reading, writing = os.pipe()
    task = json.dumps([module, jobs, warm_up_path, flags, writing], default=str)
    with tempfile.TemporaryFile("w+", errors="replace") as log, open(reading) as results:
        with subprocess.Popen(
            [PYTHON, "-m", __name__, task],
            cwd=ROOT,
            env={**os.environ, **environment, **_ENVIRONMENT},
            stdout=log,
            stderr=log,
            pass_fds=[writing],
        ) as process:
            os.close(writing)
            for line in results:
                yield Figures(*json.loads(line))
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"The peer {module} failed:\n{log.read()[-6000:]}")


def engine_arguments(flags):
    """The engine's part of the flags of `vllm serve`, as keywords. The rest keep the peer's defaults."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    given, defaults = (vars(parser.parse_known_args(words)[0]) for words in (flags, []))
    return {name: value for name, value in given.items() if value != defaults[name]}


def computed_tokens():
    """vLLM's own count so far, for the engine that this process started."""
    from prometheus_client import REGISTRY

    return round(
        sum(
            sample.value
            for metric in REGISTRY.collect()
            for sample in metric.samples
            if sample.name == "vllm:prompt_tokens_by_source_total"
            and sample.labels["source"] == "local_compute"
        )
    )


def _main(module, jobs, warm_up_path, flags, results_fd):
    os.set_inheritable(results_fd, False)
    start = importlib.import_module(f"benchmarks.arms.{module}").start
    with tempfile.TemporaryDirectory() as folder, start(flags, warm_up_path) as answer:
        for arm, input_path in jobs:
            figures = answer(arm, input_path, output_path := Path(folder, "out.jsonl"))
            check_rows(arm, input_path, output_path)
            os.write(results_fd, f"{json.dumps(figures)}\n".encode())


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
