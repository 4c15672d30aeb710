"""Runs whole jobs as a user would, from Python or through the command."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable

from beam_llm import run_inference
from tests.support.stand_in import MODEL

COMMAND = str(Path(sys.executable).with_name("beam-llm"))


def write_jsonl(path, rows):
    """A row that is text is a prompt."""
    rows = [{"prompt": row} if isinstance(row, str) else row for row in rows]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_delta(path):
    return pa.table(DeltaTable(path).scan()).to_pylist()


def codes(rows, key="prompt"):
    """Each row's error code, or None, by its `key`."""
    return {row[key]: (row["model_output_error"] or "").partition(":")[0] or None for row in rows}


def run_job(input_source, output_table, model_name=MODEL, **options):
    """The report of a job that succeeds."""
    return run_inference(input_source, model_name, output_table, **options).get_result()


def flags(**options):
    return [
        f"--{name}={json.dumps(value) if isinstance(value, dict | list | bool) else value}"
        for name, value in options.items()
        if value is not None
    ]


def start_command(*words, **options):
    """`beam-llm`, in a process group of its own, as a shell would start it."""
    return subprocess.Popen(
        [COMMAND, *words, *flags(**options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def command(*words, **options):
    """The exit status, the output and the error output."""
    with start_command(*words, **options) as process:
        output, errors = process.communicate()
    return process.returncode, output, errors
