"""What the benchmark must show. A target is checked only if its arms ran."""

from benchmarks.overhead import FORMATS

_SHARED = ("tenants", "rag", "xquad")
_UNSORTED_PEERS = ("generate", "run-batch", "ray", "stock")
_OF_THE_LIMIT = {"rag": 0.90, "unique": 0.90, "long-tail": 0.90, "xquad": 0.80, "short": 0.65}
_OF_STOCK = {"tenants": 3.0, "rag": 3.0, "xquad": 2.2, "unique": 0.95}
_LARGE = ("400,000 rows", "identical", "one prefix", "wide")


def targets(cells):
    """(what, measured, "≤" or "≥", bound) for each target. `cells` has figures by (workload, arm)."""
    for what, figure, arguments, sign, bound in [*_on_vllm(), *_of_the_prompt_loop(), *_on_the_stand_in()]:
        try:
            yield what, figure(cells, *arguments), sign, bound
        except KeyError:
            continue


def _on_vllm():
    for w in _SHARED:
        yield f"speed ÷ the fastest peer, {w}", _against_fastest, (w,), "≥", 1.5
        yield f"speed ÷ Daft, {w}-20k", _speed, (f"{w}-20k", "ours", "daft"), "≥", 1.0
    for w, bound in _OF_THE_LIMIT.items():
        yield f"speed ÷ sorted `LLM.generate`, {w}", _speed, (w, "ours", "sorted"), "≥", bound
        yield f"seconds of sorted `LLM.generate`, {w}", _figure, (w, "sorted", "seconds"), "≥", 30
    yield "four prompts: computed ÷ their joint floor", _waste, ("prompts", "four-prompts"), "≤", 1.02
    yield "four prompts: speed ÷ four jobs", _speed, ("prompts", "four-prompts", "four-jobs"), "≥", 2.0
    yield "fields: computed ÷ the best order's floor", _waste, ("fields", "best-order"), "≤", 1.05
    yield "fields: speed ÷ the given order", _speed, ("fields", "best-order", "given-order"), "≥", 2.5
    yield "labels: % of rows with the same label", _same_label, (), "≥", 99
    yield "labels: speed ÷ constrained decoding", _speed, ("labels", "probabilities", "constrained"), "≥", 1.0
    yield "embed: speed ÷ `LLM.embed`", _speed, ("embed", "ours", "llm-embed"), "≥", 0.85
    for w in _SHARED:
        yield f"computed ÷ floor, {w}", _waste, (w, "ours"), "≤", 1.10
        yield f"the same over two servers, {w}", _waste, (w, "two-servers"), "≤", 1.20
        yield f"the busier server's share, {w}", _figure, (w, "two-servers", "largest_share"), "≤", 0.60
    for w, bound in _OF_STOCK.items():
        yield f"speed ÷ stock, {w}", _speed, (w, "ours", "stock"), "≥", bound
    yield "keyed: computed ÷ floor, tenants", _waste, ("tenants", "keyed"), "≤", 1.3
    yield "keyed: speed ÷ stock, unique", _speed, ("unique", "keyed", "stock"), "≥", 0.8


def _of_the_prompt_loop():
    yield "try's first answer: warm ÷ cold", _speed, ("first answer", "cold", "warm"), "≤", 0.1
    for w in ("xquad", "long answers"):
        yield f"real time ÷ the estimate's low end, {w}", _estimated, (w, "seconds", "low"), "≥", 1
        yield f"real time ÷ the estimate's high end, {w}", _estimated, (w, "seconds", "high"), "≤", 1
        yield f"the estimate's high end ÷ its low end, {w}", _estimated, (w, "high", "low"), "≤", 2


def _on_the_stand_in():
    stock, loop = ("20,000 rows", "stock"), ("100,000 rows", "limit")
    for suffix in FORMATS.values():
        k20, k40, k100, k200, k400 = (f"{count},000 rows{suffix}" for count in (20, 40, 100, 200, 400))
        yield f"rows/s ÷ stock, instant server{suffix}", _ratio, (stock, (k20, "ours")), "≥", 4
        yield f"rows/s ÷ a plain loop, instant server{suffix}", _ratio, (loop, (k100, "first-run")), "≥", 0.75
        yield f"a rerun's time ÷ the first run's{suffix}", _speed, (k100, "first-run", "rerun"), "≤", 0.5
        yield f"time for 200,000 rows ÷ 20,000{suffix}", _ratio, ((k200, "ours"), (k20, "ours")), "≤", 12
        yield f"time for 400,000 rows ÷ 40,000{suffix}", _ratio, ((k400, "ours"), (k40, "ours")), "≤", 11
        yield f"peak memory ÷ (1 GiB + 6 × input), {k200}", _memory, (k200, 1024, 6), "≤", 1
        for w in _LARGE:
            yield f"peak memory ÷ (512 MiB + 2 × input), {w}{suffix}", _memory, (w + suffix, 512, 2), "≤", 1
    yield "peak memory ÷ (512 MiB + 2 × input), 100,000 vectors", _memory, ("100,000 vectors", 512, 2), "≤", 1
    yield "merge: peak memory with 6 × the table ÷ without", _merge_memory, (), "≤", 1.15
    yield "time with a slow endpoint too ÷ without", _speed, ("one slow", "ours", "two-servers"), "≤", 1.25
    yield "time of a 3-row job ÷ a bare pipeline", _speed, ("3 rows", "bare", "ours"), "≤", 1.3
    yield "the same through the command", _speed, ("3 rows", "bare", "command"), "≤", 1.3


def _figure(cells, workload, arm, name):
    return cells[workload, arm][name]


def _ratio(cells, cell, other):
    return cells[cell]["seconds"] / cells[other]["seconds"]


def _speed(cells, workload, arm, other):
    return _ratio(cells, (workload, other), (workload, arm))


def _against_fastest(cells, workload):
    """Needs `LLM.generate`, since the other peers add their own work to the same engine's."""
    peers = {"generate", *(arm for arm in _UNSORTED_PEERS if (workload, arm) in cells)}
    return min(_speed(cells, workload, "ours", peer) for peer in peers)


def _waste(cells, workload, arm):
    return cells[workload, arm]["computed"] / cells[workload, arm]["floor"]


def _estimated(cells, workload, name, other):
    return cells[workload, "estimated"][name] / cells[workload, "estimated"][other]


def _same_label(cells):
    return 100 * cells["labels", "constrained"]["same_label"]


def _merge_memory(cells):
    return cells["merge", "large"]["peak"] / cells["merge", "small"]["peak"]


def _memory(cells, workload, mib, times):
    return cells[workload, "ours"]["peak"] / (mib * 2**20 + times * cells[workload, "ours"]["bytes"])
