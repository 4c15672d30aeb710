"""Compares beam-llm with its peers on real vLLM. Exits with 1 if a target is missed."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from beam_llm.planning.cache import floor_tokens
from benchmarks import overhead, report, small_model, workloads
from benchmarks.arms import ARMS, PEERS, PEERS_PYTHON, run_arm, write_rows
from benchmarks.servers import Server, serve

TWO_SERVERS = "two-servers"
# Only these take each row's own parameters.
LONG_TAIL_ARMS = ("ours", "limit")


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
    add("--workloads", nargs="+", choices=[*workloads.BUILT_IN, "xquad", "input", *overhead.SUITES])
    add("--arms", nargs="+", choices=[*ARMS, TWO_SERVERS], default=[*ARMS, TWO_SERVERS])
    add(
        "--formats",
        nargs="+",
        choices=report.FORMATS,
        default=[*report.FORMATS],
        help="For overhead, memory.",
    )
    add("--repeats", type=int, default=3)
    add("--results", type=Path, default=Path("out/bench.json"), help="The chart is written beside it.")
    arguments = parser.parse_args()
    if arguments.endpoint and not arguments.model:
        parser.error("--endpoint needs --model, the name that the server knows")
    for name in {"xquad", "input"}.intersection(arguments.workloads or ()):
        if not getattr(arguments, name):
            parser.error(f"the workload {name} needs --{name}")
    return arguments


def chosen_workloads(arguments):
    known = dict(workloads.BUILT_IN)
    if arguments.xquad:
        known["xquad"] = lambda: workloads.from_file(arguments.xquad, workloads.XQUAD)
    if arguments.input:
        known["input"] = lambda: workloads.from_file(
            arguments.input, arguments.template, arguments.max_tokens
        )
    return {name: make() for name, make in known.items() if name in (arguments.workloads or known)}


def start_servers(arguments, folder, stack):
    if arguments.endpoint:
        return [Server(url, arguments.model) for url in arguments.endpoint]
    if arguments.model:
        return [stack.enter_context(serve(arguments.model, **arguments.engine_options))]
    model = small_model.write_small_model(folder / "small-llama")
    options = small_model.ENGINE_OPTIONS | arguments.engine_options
    return [
        stack.enter_context(serve(model, **options | {"env_vars": options["env_vars"] | {"REPLICA": str(i)}}))
        for i in range(2 if TWO_SERVERS in arguments.arms else 1)
    ]


def arms_for(workload, wanted, servers):
    can_run = {
        "keyed": workload in ("tenants", "unique", "input"),
        TWO_SERVERS: len(servers) > 1 and workload in ("tenants", "rag", "xquad", "input"),
        **dict.fromkeys(PEERS, PEERS_PYTHON.exists()),
    }
    arms = [arm for arm in wanted if can_run.get(arm, True)]
    return [arm for arm in arms if arm in LONG_TAIL_ARMS] if workload == "long-tail" else arms


def measure(arm, path, servers):
    used = servers if arm == TWO_SERVERS else servers[:1]
    for server in used:
        server.reset_cache()
    before = [server.computed_tokens() for server in used]
    urls = [server.url for server in used]
    seconds, _ = run_arm("ours" if arm == TWO_SERVERS else arm, path, used[0].model_name, urls)
    computed = [server.computed_tokens() - start for server, start in zip(used, before, strict=True)]
    return {"seconds": seconds, "computed": sum(computed), "largest_share": max(computed) / sum(computed)}


def on_vllm(arguments, folder):
    if not (inputs := chosen_workloads(arguments)):
        return
    with ExitStack() as stack:
        servers = start_servers(arguments, folder, stack)
        write_rows(folder / "warm-up.jsonl", next(iter(inputs.values()))[:64])
        for server in servers:
            measure("limit", folder / "warm-up.jsonl", [server])
        for workload, rows in inputs.items():
            write_rows(path := folder / f"{workload}.jsonl", rows)
            floor = floor_tokens(
                [servers[0].tokenize(row["prompt"]) for row in rows], servers[0].block_size()
            )
            arms = arms_for(workload, arguments.arms, servers)
            for repeat in range(arguments.repeats):
                for arm in reversed(arms) if repeat % 2 else arms:
                    try:
                        figures = measure(arm, path, servers)
                    except RuntimeError as error:
                        if arm not in PEERS:
                            raise
                        print(f"{workload}, {arm}: left out of this repeat. {error}", file=sys.stderr)
                    else:
                        yield {"workload": workload, "arm": arm, "floor": floor, **figures}


def main():
    arguments, runs = parse_arguments(), []
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        parts = [on_vllm(arguments, Path(folder))]
        for name in arguments.workloads or overhead.SUITES:
            if name in overhead.SUITES:
                parts.append(overhead.SUITES[name](Path(folder), arguments.repeats, arguments.formats))
        for run in (run for part in parts for run in part):
            runs.append(run)
            arguments.results.write_text(json.dumps(runs, indent=1))
            print(report.describe(run), file=sys.stderr, flush=True)
    return report.show(runs, arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    sys.exit(main())
