"""Compares beam-llm with its peers on real vLLM. Exits with 1 if a run fails or a target is missed."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import embedding, overhead, peers, prompt_loop, report
from benchmarks.cells import ARMS, WORKLOADS, chosen_cells
from benchmarks.on_vllm import TWO_SERVERS, Bench

SUITES = overhead.SUITES | embedding.SUITES


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    add = parser.add_argument
    add("--model", help="Any model. By default a small random one, with a cache of 8,192 tokens.")
    add("--engine_options", type=json.loads, default={}, help='As JSON, such as {"max_model_len": 4096}.')
    add("--endpoint", action="append", help="A server on this machine, run with VLLM_SERVER_DEV_MODE=1.")
    add("--xquad", help="XQuAD's English part, as JSON Lines with `context` and `question`.")
    add("--input", help="Your own JSON Lines file, as one more workload.")
    add("--template", default="{prompt}", help="Makes a prompt of a row of --input, as str.format does.")
    add("--max_tokens", type=int, default=4, help="The length of the answers to --input.")
    add("--workloads", nargs="+", choices=[*WORKLOADS, prompt_loop.NAME, *SUITES])
    add("--arms", nargs="+", choices=ARMS)
    add("--formats", nargs="+", choices=overhead.FORMATS, help="For overhead and memory. By default jsonl.")
    add("--full", action="store_true", help="Also the slow cells and formats that are left out by default.")
    add("--scale", type=float, default=1, help="Multiplies the number of rows of the workloads on vLLM.")
    add("--repeats", type=int, default=1)
    add("--results", type=Path, default=Path("out/bench.json"), help="The chart is written beside it.")
    arguments = parser.parse_args()
    if arguments.endpoint and not arguments.model:
        parser.error("--endpoint needs --model, the name that the server knows")
    for name in WORKLOADS.keys() & (arguments.workloads or ()):
        if (option := WORKLOADS[name].option) and not getattr(arguments, option):
            parser.error(f"the workload {name} needs --{option}")
    return arguments


def runnable_cells(arguments):
    def obstacle(name, arm):
        if arguments.endpoint and (arm in peers.MODULES or name == "labels"):
            return "they start an engine of their own, and --endpoint is given"
        if arm == TWO_SERVERS and (arguments.model and len(arguments.endpoint or ()) < 2):
            return "with --model, they need --endpoint twice"
        return "they need `make peers`" if arm in peers.MODULES and not peers.PYTHON.exists() else None

    obstacles = {cell: obstacle(*cell) for cell in chosen_cells(arguments)}
    for reason in set(filter(None, obstacles.values())):
        arms = dict.fromkeys(arm for (_, arm), own in obstacles.items() if own == reason)
        print(f"Left out the runs of {', '.join(arms)}: {reason}.", file=sys.stderr)
    return [cell for cell, reason in obstacles.items() if not reason]


def all_runs(arguments, folder):
    if cells := runnable_cells(arguments):
        yield from Bench(arguments, folder).run(cells)
    is_default = not (arguments.workloads or arguments.arms or arguments.model)
    if is_default or prompt_loop.NAME in (arguments.workloads or ()):
        yield from prompt_loop.prompt_loop(folder, arguments)
    formats = arguments.formats or (overhead.FORMATS if arguments.full else ["jsonl"])
    for name in arguments.workloads or (() if arguments.arms else SUITES):
        if name in SUITES:
            yield from SUITES[name](folder, arguments.repeats, formats)


def main():
    arguments, runs = parse_arguments(), []
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for run in all_runs(arguments, Path(folder)):
            runs.append(run)
            arguments.results.write_text(json.dumps(runs, indent=1))
            print(report.describe(run), file=sys.stderr, flush=True)
    if not runs:
        sys.exit("Nothing ran: none of those arms runs on those workloads.")
    return report.show(runs, arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    sys.exit(main())
