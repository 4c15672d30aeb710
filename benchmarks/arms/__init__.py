"""The ways to answer a file that the benchmark compares. Each runs in a process of its own.

An arm is a function of (input path, output path, model name, server URLs). Its time starts once
its module's imports and `set_up` are done.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PEERS_PYTHON = ROOT / ".venv-peers/bin/python"
ARMS = {
    "stock": "stock.run_inference",
    "naive": "stock.naive_grouping",
    "ray": "ray_data.http_processor",
    "daft": "daft_openai.prompt_column",
    "ours": "ours.job",
    "keyed": "ours.keyed_job",
    "limit": "limit.sliding_window",
}
# The same job twice, with one checkpoint.
_RESUME_ARMS = {"first-run": "ours.checkpointed_job", "rerun": "ours.checkpointed_job"}
PEERS = ("ray", "daft")
_NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "DAFT_ANALYTICS_ENABLED": "0", "DO_NOT_TRACK": "1"}


def run_arm(arm, input_path, model_name, urls):
    """The arm's seconds and its peak memory in bytes. Raises unless every row came out once.

    An input in another format has its rows beside it as JSON Lines.
    """
    with tempfile.TemporaryDirectory() as folder:
        output, figures = Path(folder, "out.jsonl"), Path(folder, "figures.json")
        arguments = json.dumps([arm, str(figures), str(input_path), str(output), model_name, urls])
        code = "import sys, benchmarks.arms as arms; arms.main(sys.argv[1])"
        with Path(folder, "log").open("w+") as log:
            process = subprocess.Popen(
                [PEERS_PYTHON if arm in PEERS else sys.executable, "-c", code, arguments],
                cwd=ROOT,
                env={**os.environ, **_NO_TELEMETRY, "BEAM_LLM_HOME": folder},
                stdout=log,
                stderr=log,
            )
            together = _watch_memory(process)
        if process.returncode:
            raise RuntimeError(f"The arm {arm} failed:\n{Path(folder, 'log').read_text()[-3000:]}")
        if _prompts(output) != _prompts(Path(input_path).with_suffix(".jsonl")):
            raise RuntimeError(f"The arm {arm} lost or repeated rows.")
        seconds, own_peak = json.loads(figures.read_text())
        return seconds, max(own_peak, together)


def _watch_memory(process):
    """Waits for the process. Gives the most that it and all of its children were seen to hold together."""
    import psutil  # The peers' environment lacks it.

    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
            process.wait(0.5)
    return peak


def main(arguments):
    arm, figures, *task = json.loads(arguments)
    module, _, name = (ARMS | _RESUME_ARMS)[arm].partition(".")
    loaded = importlib.import_module(f"{__name__}.{module}")
    getattr(loaded, "set_up", lambda: None)()
    started = time.perf_counter()
    getattr(loaded, name)(*task)
    seconds = time.perf_counter() - started
    # Unlike getrusage, this leaves out the memory of the process that started this one.
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    Path(figures).write_text(json.dumps([seconds, int(peak_kib) * 1024]))


def read_rows(path):
    with open(path, encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def write_rows(path, rows):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def shared_params(path):
    """The first row's parameters, for arms that cannot vary them by row."""
    return next(read_rows(path))["params"]


def _prompts(path):
    return sorted(hash(row["prompt"]) for row in read_rows(path))
