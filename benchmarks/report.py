"""The table and the chart of docs/performance.md, then the targets.

To show saved results again, from one run or several: python -m benchmarks.report FILE...
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.cells import WORKLOADS
from benchmarks.targets import targets

# The table's columns, and the arms that fill them.
_COLUMNS = {
    "beam-llm": ("ours", "four-prompts", "best-order", "probabilities"),
    "`LLM.generate`": ("generate",),
    "`run-batch`": ("run-batch",),
    "Ray Data": ("ray",),
    "Daft": ("daft",),
    "Stock Beam": ("stock",),
    "Sorted `LLM.generate`": ("sorted",),
    "Without the feature": ("four-jobs", "given-order", "constrained"),
}
_COLOURS = {
    "ours": "#e8590c",
    "generate": "#555",
    "run-batch": "#999",
    "ray": "#7aa6c2",
    "daft": "#b594b6",
    "sorted": "#cfd8c5",
}


def describe(run):
    if "error" in run:
        return f"{run['workload']}, {run['arm']}: {run['error']}"
    waste = f", {run['computed'] / run['floor']:.2f} × floor" if "floor" in run else ""
    peak = f", {run['peak'] / 2**20:,.0f} MiB" if "peak" in run else ""
    return f"{run['workload']}, {run['arm']}: {run['seconds']:.1f} s{waste}{peak}"


def medians(runs):
    """By (workload, arm), the median of each figure."""
    figures = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for name, value in run.items():
            if isinstance(value, int | float):
                figures[run["workload"], run["arm"]][name].append(value)
    return {
        cell: {name: statistics.median(values) for name, values in own.items()}
        for cell, own in figures.items()
    }


def show(runs, chart_path):
    """Gives 1 if a run failed or a target was missed, else 0."""
    cells = medians(runs)
    _print_table(cells)
    _draw(cells, chart_path)
    print("| Measure | Measured | Target |\n|---|---|---|")
    missed = False
    for what, measured, sign, bound in targets(cells):
        met = measured <= bound if sign == "≤" else measured >= bound
        print(f"| {what} | {measured:.2f} | {sign} {bound:g}{'' if met else ', missed'} |")
        missed |= not met
    if failed := [f"{run['arm']} on {run['workload']}" for run in runs if "error" in run]:
        print(f"\nFailed: {', '.join(failed)}")
    return int(missed or bool(failed))


def _print_table(cells):
    """Each cell has the seconds, then the prompt tokens computed ÷ the floor."""
    rows = {}
    for workload in WORKLOADS:
        for heading, arms in _COLUMNS.items():
            for cell in filter(None, (cells.get((workload, arm)) for arm in arms)):
                waste = f", {cell['computed'] / cell['floor']:.2f}" if "floor" in cell else ""
                row = rows.setdefault(workload, {"Workload": workload, "Rows": f"{cell['rows']:,.0f}"})
                row[heading] = f"{cell['seconds']:.1f} s{waste}"
    if headings := [h for h in ("Workload", "Rows", *_COLUMNS) if any(h in row for row in rows.values())]:
        print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
        for row in rows.values():
            print(f"| {' | '.join(row.get(heading, '') for heading in headings)} |")
        print()


def _draw(cells, path):
    """Rows a second on each workload that beam-llm and a peer that embeds vLLM both ran."""
    from matplotlib.figure import Figure

    ran = {workload: [arm for arm in _COLOURS if (workload, arm) in cells] for workload in WORKLOADS}
    groups = {workload: arms for workload, arms in ran.items() if "ours" in arms and len(arms) > 1}
    if not groups:
        return
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    start, centres, shown = 0, [], {}
    for workload, arms in groups.items():
        for place, arm in enumerate(arms, start):
            cell = cells[workload, arm]
            shown[arm] = axes.bar(place, cell["rows"] / cell["seconds"], 0.9, color=_COLOURS[arm])
            axes.bar_label(shown[arm], fmt="%.0f", fontsize=8)
        centres.append(start + (len(arms) - 1) / 2)
        start += len(arms) + 1
    axes.set_xticks(centres, groups)
    axes.set_ylabel("Rows a second")
    axes.spines[["top", "right"]].set_visible(False)
    legend = {name.replace("`", ""): shown[arms[0]] for name, arms in _COLUMNS.items() if arms[0] in shown}
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=6, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    files = [Path(word) for word in sys.argv[1:]]
    saved = [run for file in files for run in json.loads(file.read_text())]
    sys.exit(show(saved, files[0].with_suffix(".png")))
