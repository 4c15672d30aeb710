"""Medians, targets and the chart. To show saved results again: python -m benchmarks.report FILE"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

NAMES = {
    "stock": "Stock `RunInference`",
    "naive": "128-character groups",
    "ray": "Ray Data, HTTP",
    "daft": "Daft, OpenAI",
    "ours": "beam-llm",
    "keyed": "beam-llm, keyed",
    "two-servers": "beam-llm, two servers",
    "first-run": "beam-llm, named checkpoint",
    "rerun": "beam-llm, all in the checkpoint",
    "command": "beam-llm, the command",
    "limit": "The limit",
    "bare": "A bare Beam pipeline",
}
FORMATS = {"jsonl": "", "csv": ", CSV", "parquet": ", Parquet"}
"""What each input format adds to a workload's name."""
_COLOURS = {"stock": "#555", "naive": "#999", "ray": "#7aa6c2", "daft": "#b594b6", "ours": "#e8590c"}
_LARGE = ("400,000 rows", "identical", "one prefix", "wide")
_SHARED = ("tenants", "rag", "xquad")


def describe(run):
    waste = f"{run['computed'] / run['floor']:.2f} × floor, " if "floor" in run else ""
    return f"{run['workload']}, {run['arm']}: {waste}{run['seconds']:.1f} s"


def medians(runs):
    """By (workload, arm), the median of each figure."""
    groups = defaultdict(list)
    for run in runs:
        groups[run["workload"], run["arm"]].append(run)
    return {
        key: {
            name: statistics.median(run[name] for run in group)
            for name in group[0].keys() - {"workload", "arm"}
        }
        for key, group in groups.items()
    }


def targets(cells):
    """(what, measured, "≤" or "≥", bound) for each target whose arms were run."""

    def waste(workload, arm):
        return cells[workload, arm]["computed"] / cells[workload, arm]["floor"]

    def speed(workload, arm, other):
        return cells[workload, other]["seconds"] / cells[workload, arm]["seconds"]

    def share(workload):
        return cells[workload, "two-servers"]["largest_share"]

    def memory(workload, mib, times):
        return cells[workload, "ours"]["peak"] / (mib * 2**20 + times * cells[workload, "ours"]["bytes"])

    def ratio(workload, arm, other_workload, other_arm):
        return cells[workload, arm]["seconds"] / cells[other_workload, other_arm]["seconds"]

    def overheads(suffix):
        """The targets that hold for every input format."""
        k20, k40, k100, k200, k400 = (f"{count},000 rows{suffix}" for count in (20, 40, 100, 200, 400))
        stock, loop = ("20,000 rows", "stock"), ("100,000 rows", "limit")
        return [
            (f"rows/s ÷ stock, instant server{suffix}", ratio, (*stock, k20, "ours"), "≥", 4),
            (f"rows/s ÷ a plain loop, instant server{suffix}", ratio, (*loop, k100, "first-run"), "≥", 0.75),
            (f"a rerun's time ÷ the first run's{suffix}", speed, (k100, "first-run", "rerun"), "≤", 0.5),
            (f"time for 200,000 rows ÷ 20,000{suffix}", ratio, (k200, "ours", k20, "ours"), "≤", 12),
            (f"time for 400,000 rows ÷ 40,000{suffix}", ratio, (k400, "ours", k40, "ours"), "≤", 11),
            (f"peak memory ÷ (1 GiB + 6 × input), {k200}", memory, (k200, 1024, 6), "≤", 1),
            *(
                (f"peak memory ÷ (512 MiB + 2 × input), {w}{suffix}", memory, (w + suffix, 512, 2), "≤", 1)
                for w in _LARGE
            ),
        ]

    speeds = {"tenants": 3.0, "rag": 3.0, "xquad": 2.2, "unique": 0.95}
    for what, figure, arguments, sign, bound in [
        *((f"computed ÷ floor, {w}", waste, (w, "ours"), "≤", 1.10) for w in _SHARED),
        *((f"the same over two servers, {w}", waste, (w, "two-servers"), "≤", 1.20) for w in _SHARED),
        *((f"the busier server's share, {w}", share, (w,), "≤", 0.60) for w in _SHARED),
        *((f"speed ÷ stock, {w}", speed, (w, "ours", "stock"), "≥", b) for w, b in speeds.items()),
        ("speed ÷ the limit, long-tail", speed, ("long-tail", "ours", "limit"), "≥", 0.85),
        ("keyed: computed ÷ floor, tenants", waste, ("tenants", "keyed"), "≤", 1.3),
        ("keyed: speed ÷ stock, unique", speed, ("unique", "keyed", "stock"), "≥", 0.8),
        *(target for suffix in FORMATS.values() for target in overheads(suffix)),
        ("time with a slow endpoint too ÷ without", speed, ("one slow", "ours", "two-servers"), "≤", 1.25),
        ("time of a 3-row job ÷ a bare pipeline", speed, ("3 rows", "bare", "ours"), "≤", 1.3),
        ("the same through the command", speed, ("3 rows", "bare", "command"), "≤", 1.3),
    ]:
        try:
            yield what, figure(*arguments), sign, bound
        except KeyError:
            continue


def show(runs, chart_path):
    """Prints both tables, draws the chart, and gives 1 if a target was missed."""
    cells = medians(runs)
    columns = list(dict.fromkeys(workload for workload, _ in cells))
    print(f"| Arm | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for arm, name in NAMES.items():
        if any(row := [_cell(cells.get((workload, arm))) for workload in columns]):
            print(f"| {name} | {' | '.join(row)} |")
    print("\n| Measure | Measured | Target |\n|---|---|---|")
    missed = False
    for what, measured, sign, bound in targets(cells):
        met = measured <= bound if sign == "≤" else measured >= bound
        print(f"| {what} | {measured:.2f} | {sign} {bound:g}{'' if met else ', missed'} |")
        missed |= not met
    if drawn := [w for w in columns if "floor" in cells.get((w, "stock"), ())]:
        _draw(cells, drawn, chart_path)
    return int(missed)


def _cell(cell):
    if cell is None:
        return ""
    if not {"floor", "peak"} & cell.keys():
        return f"{cell['seconds']:.2f} s"
    other = (
        f"{cell['computed'] / cell['floor']:.2f}" if "floor" in cell else f"{cell['peak'] / 2**20:,.0f} MiB"
    )
    return f"{other}, {cell['seconds']:.1f} s"


def _draw(cells, columns, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    for place, (arm, colour) in enumerate(_COLOURS.items()):
        if shown := [(x, w) for x, w in enumerate(columns) if (w, arm) in cells]:
            heights = [cells[w, "stock"]["seconds"] / cells[w, arm]["seconds"] for _, w in shown]
            places = [x + (place - 2) * 0.17 for x, _ in shown]
            bars = axes.bar(places, heights, 0.16, color=colour, label=NAMES[arm].replace("`", ""))
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(columns)), columns)
    axes.set_ylabel("Speed ÷ stock Beam")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    results = Path(sys.argv[1])
    sys.exit(show(json.loads(results.read_text()), results.with_suffix(".png")))
