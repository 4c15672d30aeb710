"""`beam-llm try`: its first answer on a cold and a warm engine, and its estimate against the real job."""

import contextlib
import io
import subprocess
import sys
import time

import beam_llm
from benchmarks import features, small_model, workloads
from benchmarks.arms import ROOT, write_rows

NAME = "prompt-loop"
_COMMAND = [sys.executable, "-m", "beam_llm"]
_WARM_TRIES = 3
_STORY = "A customer wrote: {{ review }}\n\nTell the story of that purchase, in a few paragraphs."


def prompt_loop(folder, arguments):
    stop = [*_COMMAND, "engine", "stop"]
    subprocess.run(stop, check=True, capture_output=True)
    try:
        template = (ROOT / "examples/questions.jinja").read_text()
        yield {"workload": "first answer", "arm": "cold", "seconds": _first_answer(template)}
        for number in range(_WARM_TRIES):
            # An edit at the very start, so that the cache holds none of the prompt.
            seconds = _first_answer(f"Draft {number}. {template}")
            yield {"workload": "first answer", "arm": "warm", "seconds": seconds}
        rows = features.reviews(round(200 * arguments.scale))
        options = {"prompt_template": _STORY, "max_new_tokens": 128}
        yield _estimate_and_run("long answers", rows, folder, small_model.TOKENIZER, options)
        if arguments.xquad:
            rows = workloads.xquad(arguments.xquad, round(3_570 * arguments.scale))
            model = str(small_model.write_small_model(folder / "small-llama"))
            options = {"api": "completions", "params_column": "params", **small_model.ENGINE_OPTIONS}
            yield _estimate_and_run("xquad", rows, folder, model, options)
    finally:
        subprocess.run(stop, check=True, capture_output=True)


def _first_answer(template):
    """Seconds from the start of the command, with the demo's input and options."""
    words = ["try", "--input=examples/data/questions.jsonl", f"--model={small_model.TOKENIZER}"]
    words += [f"--prompt_template={template}", "--max_new_tokens=40"]
    started = time.perf_counter()
    with subprocess.Popen([*_COMMAND, *words], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        times = [time.perf_counter() - started for line in process.stdout if line.startswith("Answer")]
    if process.returncode:
        raise RuntimeError("beam-llm try failed.")
    return times[0]


def _estimate_and_run(name, rows, folder, model, options):
    """The job runs on the engine that the estimate left warm."""
    write_rows(path := folder / f"{name} to estimate.jsonl", rows)
    with contextlib.redirect_stdout(io.StringIO()):
        estimate = beam_llm.preview(path, model, estimate=True, **options).estimate
    print(estimate, file=sys.stderr)
    report = beam_llm.run_inference(path, model, path.with_suffix(".out.jsonl"), **options).get_result()
    low, high = (hours * 3600 for hours in estimate.hours)
    return {"workload": name, "arm": "estimated", "seconds": report["seconds"], "low": low, "high": high}
