"""What the pipeline itself costs: rows of 1 KB, file to file, against a server that answers at once."""

import csv
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pyarrow.json
import pyarrow.parquet

from benchmarks.arms import ROOT, read_rows, run_arm, write_rows
from benchmarks.merge import merge_memory
from tests.support.ports import listens

FORMATS = {"jsonl": "", "csv": ", CSV", "parquet": ", Parquet"}
"""What each input format adds to a workload's name."""
_BARE_PIPELINE = """
import apache_beam as beam
with beam.Pipeline("FnApiRunner") as pipeline:
    pipeline | beam.Create(["a", "b", "c"]) | beam.Map(str.upper)
"""
_THREE_ROW_JOB = "import sys, beam_llm; beam_llm.run_inference(*sys.argv[1:4], endpoint=sys.argv[4])"
_START_UPS_A_REPEAT = 3
# These read JSON Lines, and every format is compared with that.
_BASELINES = ("limit", "stock")


def overhead(folder, repeats, formats):
    """The ratios that lie near their targets are repeated. The others take minutes, and run once."""
    with instant_server() as url:
        for _ in range(repeats):
            arms = ("limit", "first-run", "rerun")
            yield from _measure("100,000 rows", _rows(100_000), arms, formats, folder, url)
        for count in (20_000, 40_000, 200_000, 400_000):
            arms = ("stock", "ours") if count == 20_000 else ("ours",)
            yield from _measure(f"{count:,} rows", _rows(count), arms, formats, folder, url)


def memory(folder, repeats, formats):
    """Inputs that would put much in one place. Memory hardly varies, so each runs once."""
    source = random.Random(0)
    text = source.randbytes(480).hex()
    inputs = {
        "identical": (_row(text) for _ in range(400_000)),
        "one prefix": (_row(text[:700] + source.randbytes(130).hex()) for _ in range(400_000)),
        "wide": ({**row, "unused": source.randbytes(50_000).hex()} for row in _rows(4_000)),
    }
    with instant_server() as url:
        for name, rows in inputs.items():
            yield from _measure(name, rows, ["ours"], formats, folder, url)


def start_up(folder, repeats, formats):
    """Whole processes, imports included."""
    write_rows(path := folder / "three.jsonl", _rows(3))
    with instant_server() as url:
        job = [str(path), "stand-in", str(folder / "three-answers.jsonl"), url]
        flags = [
            f"--{name}={value}"
            for name, value in zip(("input", "model", "output", "endpoint"), job, strict=True)
        ]
        programs = {
            "bare": ["-c", _BARE_PIPELINE],
            "ours": ["-c", _THREE_ROW_JOB, *job],
            "command": ["-m", "beam_llm", "run", *flags],
        }
        # As an installed package has, and Beam too.
        subprocess.run([sys.executable, "-m", "compileall", "-q", "beam_llm"], cwd=ROOT, check=True)
        environment = {**os.environ, "BEAM_LLM_HOME": str(folder)}
        for _ in range(repeats * _START_UPS_A_REPEAT):
            for arm, words in programs.items():
                started = time.perf_counter()
                subprocess.run([sys.executable, *words], env=environment, capture_output=True, check=True)
                yield {"workload": "3 rows", "arm": arm, "seconds": time.perf_counter() - started}


def failover(folder, repeats, formats):
    """A second endpoint whose answers take ten times as long."""
    write_rows(path := folder / "rows.jsonl", _rows(3_000))
    with instant_server("--delay", "1") as fast, instant_server("--delay", "10") as slow:
        for _ in range(repeats):
            for arm, urls in {"ours": [fast], "two-servers": [fast, slow]}.items():
                seconds, _ = run_arm("ours", path, "stand-in", urls)
                yield {"workload": "one slow", "arm": arm, "seconds": seconds}


def merge(folder, repeats, formats):
    with instant_server() as url:
        yield from merge_memory(folder, url)


SUITES = {"merge": merge, "overhead": overhead, "failover": failover, "memory": memory, "start-up": start_up}


def _measure(workload, rows, arms, formats, folder, url):
    """In every format, the input's size is that of its rows as JSON Lines."""
    write_rows(lines := folder / "rows.jsonl", rows)

    def run(name, arm, path):
        seconds, peak = run_arm(arm, path, "stand-in", [url])
        return {"workload": name, "arm": arm, "seconds": seconds, "peak": peak, "bytes": lines.stat().st_size}

    yield from (run(workload, arm, lines) for arm in arms if arm in _BASELINES)
    for format_ in formats:
        path = _convert(lines, format_)
        yield from (run(workload + FORMATS[format_], arm, path) for arm in arms if arm not in _BASELINES)
        shutil.rmtree(path.with_suffix(".checkpoint"), ignore_errors=True)


def _convert(lines, format_):
    """The same rows beside `lines`, as the usual library writes them by default."""
    path = lines.with_suffix(f".{format_}")
    if format_ == "parquet":
        pyarrow.parquet.write_table(pyarrow.json.read_json(lines), path)
    elif format_ == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, next(read_rows(lines)))
            writer.writeheader()
            writer.writerows(row | {"params": json.dumps(row["params"])} for row in read_rows(lines))
    return path


def _rows(count):
    source = random.Random(0)
    prefixes = [source.randbytes(350).hex() for _ in range(500)]
    return (_row(source.choice(prefixes) + source.randbytes(130).hex()) for _ in range(count))


def _row(prompt):
    return {"prompt": prompt, "params": {"max_tokens": 4}}


@contextmanager
def instant_server(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.support.stand_in", "--port", str(port), *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not listens(port):
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
