"""Which arms run on which workloads."""

from collections.abc import Callable
from typing import NamedTuple

from beam_llm.planning.cache import floor_tokens
from benchmarks import features, workloads


def _prompts_floor(rows, encode, block_size):
    return floor_tokens((encode(row["prompt"]) for row in rows), block_size)


class Workload(NamedTuple):
    make: Callable
    """Gives the rows. It takes their number, after the file that `option` names if there is one."""
    count: int
    arms: str
    """Those that run by default: what the targets need, within an hour."""
    more_arms: str = ""
    """Those that run with --full, or when they are named."""
    option: str | None = None
    floor: Callable | None = _prompts_floor


_SHARED = "ours sorted generate stock two-servers"
# Daft sorts 5,000 rows at a time, so a fair comparison needs several times as many.
WORKLOADS = {
    "tenants": Workload(
        workloads.tenants, 4_000, "ours generate run-batch ray stock keyed two-servers", "sorted"
    ),
    "rag": Workload(workloads.rag, 4_000, _SHARED, "run-batch ray"),
    "xquad": Workload(workloads.xquad, 3_570, _SHARED, "run-batch ray", option="xquad"),
    "unique": Workload(workloads.unique, 4_000, "ours sorted stock keyed"),
    "long-tail": Workload(workloads.long_tail, 4_000, "ours sorted"),
    "short": Workload(workloads.short, 11_000, "ours sorted"),
    "tenants-20k": Workload(workloads.tenants, 20_000, "ours daft"),
    "rag-20k": Workload(workloads.rag, 20_000, "", "ours daft"),
    "xquad-20k": Workload(workloads.xquad, 20_000, "", "ours daft", option="xquad"),
    "prompts": Workload(features.passages, 240, "four-prompts four-jobs", "", "xquad", features.joint_floor),
    "fields": Workload(
        features.joined_table, 1_200, "best-order given-order", floor=features.best_order_floor
    ),
    "labels": Workload(features.reviews, 200, "probabilities constrained", floor=None),
    "input": Workload(
        workloads.from_file, 0, "ours sorted generate stock", "run-batch ray daft keyed two-servers", "input"
    ),
}
ARMS = list(dict.fromkeys(" ".join(f"{w.arms} {w.more_arms}" for w in WORKLOADS.values()).split()))


def chosen_cells(arguments):
    """The (workload, arm) pairs that the command line asks for."""
    for name, workload in WORKLOADS.items():
        if name not in (arguments.workloads or WORKLOADS):
            continue
        if workload.option and not getattr(arguments, workload.option):
            continue
        usual, possible = workload.arms.split(), f"{workload.arms} {workload.more_arms}".split()
        is_named = arguments.workloads and (arguments.arms or not usual)
        arms = possible if arguments.full or is_named else usual
        yield from ((name, arm) for arm in arms if arm in (arguments.arms or arms))


def make_rows(name, arguments):
    workload = WORKLOADS[name]
    if name == "input":
        return workload.make(arguments.input, arguments.template, arguments.max_tokens)
    files = [getattr(arguments, workload.option)] if workload.option else []
    return workload.make(*files, max(round(workload.count * arguments.scale), 8))
