"""Embedding: its speed on real vLLM against `LLM.embed`, and its memory against an instant server."""

import random
import sys

from benchmarks import peers
from benchmarks.arms import run_arm, write_rows
from benchmarks.overhead import instant_server
from benchmarks.servers import engine_settings, serve
from benchmarks.workloads import Words

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ROWS = 1_500


def speed(folder, repeats, formats):
    """Distinct texts of 8 to 100 words, in no order. Neither time includes the engine's start."""
    if not peers.PYTHON.exists():
        print("Left out the runs of embed: they need `make peers`.", file=sys.stderr)
        return
    words, lengths = Words(), random.Random(0)
    path, warm_up = folder / "texts.jsonl", folder / "few-texts.jsonl"
    for each, count in ((path, _ROWS), (warm_up, 64)):
        write_rows(each, ({"prompt": words(lengths.randint(8, 100))} for _ in range(count)))
    run = {"workload": "embed", "rows": _ROWS}
    settings = engine_settings(MODEL, task="embed")
    for figures in peers.run_peer("llm_embed", [("embed", path)] * repeats, warm_up, *settings):
        yield {**run, "arm": "llm-embed", "seconds": figures.seconds}
    with serve(MODEL, task="embed") as server:
        _run(warm_up, MODEL, server.url)
        for _ in range(repeats):
            yield {**run, "arm": "ours", "seconds": _run(path, MODEL, server.url)[0]}


def memory(folder, repeats, formats):
    """Short texts, so that the vectors of 384 floats are many times the input."""
    source, path = random.Random(0), folder / "short-texts.jsonl"
    write_rows(path, ({"prompt": source.randbytes(50).hex()} for _ in range(100_000)))
    with instant_server() as url:
        seconds, peak = _run(path, "stand-in", url)
    yield {
        "workload": "100,000 vectors",
        "arm": "ours",
        "seconds": seconds,
        "peak": peak,
        "bytes": path.stat().st_size,
    }


def _run(path, model_name, url):
    return run_arm("embed", path, model_name, [url], output_name="out.parquet")


SUITES = {"embed": speed, "embed-memory": memory}
