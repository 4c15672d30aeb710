"""Short ways to run the package through its public names, and to read what it wrote."""

import hashlib
import json
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import apache_beam as beam
import pyarrow as pa
from deltalake import DeltaTable

import beam_llm

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name("fixtures")
ANSWER_SUFFIXES = ["", "_row_id", "_error", "_finish_reason"]
ANSWER_SUFFIXES += ["_prompt_tokens", "_cached_tokens", "_completion_tokens"]
ANSWER_COLUMNS = [f"model_output{suffix}" for suffix in ANSWER_SUFFIXES]
HASH_OF = "hash of "
IN_PROCESS = {"runner": "apache_beam.runners.portability.fn_api_runner.FnApiRunner", "wait": True}
"""Named in full, Beam's runner gets the job as any other runner would, with no new process to wait for."""


def frozen(name):
    return json.loads((FIXTURES / name).read_text())


def restore(name, target):
    """Copies a stored folder, since a run may change it."""
    return Path(shutil.copytree(FIXTURES / name, target, dirs_exist_ok=True))


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def write_prompts(path, *prompts):
    return write_jsonl(path, [{"prompt": prompt} for prompt in prompts])


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_delta(path):
    return pa.table(DeltaTable(path).scan()).to_pylist()


def column(rows, name):
    return sorted(row[name] for row in rows)


def error_code(row):
    return (row["model_output_error"] or "").partition(":")[0] or None


def comparable(rows):
    """Rows as sorted text, in which 1 differs from 1.0, and an error is only its code."""
    coded = ({**row, "model_output_error": error_code(row)} for row in rows)
    return sorted(json.dumps(row, sort_keys=True, default=repr) for row in coded)


def released_rows(name, folder=None):
    """The output rows that the release gave for a case whose input is in `folder`.

    The id of a malformed row is a hash of the release's message, which has the input's path. So the
    fixture holds that message, and the id is computed here by the release's formula.
    """
    rows = read_jsonl(FIXTURES / "rows" / f"{name}.jsonl")
    for row in rows:
        if row.get("model_output_row_id", "").startswith(HASH_OF):
            message = row["model_output_row_id"].removeprefix(HASH_OF).replace("FOLDER", str(folder))
            digest = hashlib.blake2b(ascii([[], message]).encode(), digest_size=16)
            row["model_output_row_id"] = f"{digest.hexdigest()}-0"
    return comparable(rows)


def _save(element, folder):
    Path(folder, uuid.uuid4().hex).write_bytes(pickle.dumps(element))


def run_pipeline(build):
    """The elements of the collection that `build` makes from a pipeline, and the pipeline's result."""
    with tempfile.TemporaryDirectory() as folder:
        with beam.Pipeline("FnApiRunner") as pipeline:
            _ = build(pipeline) | "Save" >> beam.Map(_save, folder)
        return [pickle.loads(file.read_bytes()) for file in Path(folder).iterdir()], pipeline.result


def apply(transform, elements):
    return run_pipeline(lambda pipeline: pipeline | beam.Create(elements) | transform)[0]


def generate(rows, model_name, **options):
    return apply(beam_llm.Generate(model_name, **options), rows)


def counters(result):
    found = result.metrics().query(beam.metrics.MetricsFilter().with_namespace("beam_llm"))["counters"]
    totals = Counter()
    for counter in found:
        totals[counter.key.metric.name] += counter.result
    return totals


def start_command(*words):
    return subprocess.Popen(
        [sys.executable, "-m", "beam_llm", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def command(*words, status=0):
    """Runs the command, checks its exit status, and gives its standard output."""
    with start_command(*words) as process:
        output, errors = process.communicate()
    assert process.returncode == status, errors
    return output


def wait_until(condition):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Engine:
    """Makes the stand-in server the `vllm` program of this process and its children."""

    def __init__(self, folder, monkeypatch, label="live"):
        self.program, self._starts = folder / "vllm", folder / "starts"
        self._starts.touch()
        python, root = shlex.quote(sys.executable), shlex.quote(str(ROOT))
        self.program.write_text(f'#!/bin/sh\ncd {root} && exec {python} -m tests.release.server "$@"\n')
        self.program.chmod(0o755)
        monkeypatch.setenv("BEAM_LLM_VLLM", str(self.program))
        monkeypatch.setenv("RELEASE_ENGINE_STARTS", str(self._starts))
        monkeypatch.setenv("RELEASE_ENGINE_LABEL", label)

    @property
    def starts(self):
        """The arguments of each start."""
        return read_jsonl(self._starts)
