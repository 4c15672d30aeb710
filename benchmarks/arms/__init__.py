"""The ways to answer a file that the benchmark compares. Each runs in a process of its own.

An arm that calls a server is a function of (input path, output path, model name, server URLs). Its time
starts once its module's imports and `set_up` are done. `benchmarks.peers` runs the arms that embed vLLM.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_FUNCTIONS = {
    "stock": "stock.run_inference",
    "limit": "limit.sliding_window",
    "ours": "ours.job",
    "keyed": "ours.keyed_job",
    # The same job twice, with one checkpoint.
    "first-run": "ours.checkpointed_job",
    "rerun": "ours.checkpointed_job",
    "merge": "ours.merge",
    "four-prompts": "ours.four_prompts",
    "four-jobs": "ours.four_jobs",
    "best-order": "ours.best_order",
    "given-order": "ours.given_order",
    "probabilities": "ours.label_probabilities",
    "constrained": "ours.constrained_labels",
    "embed": "ours.embed",
}


def run_arm(arm, input_path, model_name, urls, keep=None, output_name="out.jsonl"):
    """The arm's seconds and its peak memory in bytes. Raises unless every row came out once.

    An input in another format has its rows beside it as JSON Lines. `keep` is a path for the output.
    """
    with tempfile.TemporaryDirectory() as folder:
        measured = measure_arm(arm, input_path, output := Path(folder, output_name), model_name, urls)
        check_rows(arm, Path(input_path).with_suffix(".jsonl"), output)
        if keep:
            shutil.move(output, keep)
        return measured


def measure_arm(arm, input_path, output, model_name, urls):
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        arguments = json.dumps([arm, str(figures), str(input_path), str(output), model_name, urls])
        code = "import sys, benchmarks.arms as arms; arms.main(sys.argv[1])"
        with Path(folder, "log").open("w+") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", code, arguments],
                cwd=ROOT,
                env={**os.environ, "BEAM_LLM_HOME": folder},
                stdout=log,
                stderr=log,
            )
            together = _watch_memory(process)
        if process.returncode:
            raise RuntimeError(f"The arm {arm} failed:\n{Path(folder, 'log').read_text()[-3000:]}")
        seconds, own_peak = json.loads(figures.read_text())
        return seconds, max(own_peak, together)


def _watch_memory(process):
    """Waits for the process. Gives the most that it and all of its children were seen to hold together."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
            process.wait(0.5)
    return peak


def main(arguments):
    arm, figures, *task = json.loads(arguments)
    module, _, name = _FUNCTIONS[arm].partition(".")
    loaded = importlib.import_module(f"{__name__}.{module}")
    getattr(loaded, "set_up", lambda: None)()
    started = time.perf_counter()
    getattr(loaded, name)(*task)
    seconds = time.perf_counter() - started
    # Unlike getrusage, this leaves out the memory of the process that started this one.
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    Path(figures).write_text(json.dumps([seconds, int(peak_kib) * 1024]))


def read_rows(path):
    if Path(path).suffix == ".parquet":
        import pyarrow.parquet

        yield from pyarrow.parquet.read_table(path, columns=["prompt"]).to_pylist()
        return
    with open(path, encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def write_rows(path, rows):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


def shared_params(path):
    """The first row's parameters, for arms that cannot vary them by row."""
    return next(read_rows(path))["params"]


def check_rows(arm, input_path, output_path):
    """Compares the input's first column with the output's column of that name."""
    column = next(iter(next(read_rows(input_path))))
    given, answered = (sorted(hash(row[column]) for row in read_rows(p)) for p in (input_path, output_path))
    if given != answered:
        raise RuntimeError(f"The arm {arm} lost or repeated rows.")
