"""The same night's merge into a small and a large Delta table, against a server that answers at once."""

import os
import shutil

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from benchmarks.arms import measure_arm, write_rows

FILE_ROWS = 10_000
FILES = {"small": 12, "large": 72}
_ROW_BYTES = 2000
_CHANGED_FILES, _EDITED, _NEW = 2, 10, 100


def merge_memory(folder, url):
    """Both tables have the same files changed. The large one has six times as many others."""
    table = folder / "merged"
    step = _CHANGED_FILES * FILE_ROWS // _EDITED
    keys = [*range(0, _CHANGED_FILES * FILE_ROWS, step), *range(-_NEW, 0)]
    files = 0
    for arm, count in FILES.items():
        for number in range(files, count):
            write_deltalake(table, _stored_rows(number * FILE_ROWS), mode="append")
        files, version = count, DeltaTable(table).version()
        rows = ({"id": key, "prompt": f"edited {key}", "params": {"max_tokens": 4}} for key in keys)
        write_rows(path := folder / "night.jsonl", rows)
        seconds, peak = measure_arm("merge", path, f"delta:{table}", "stand-in", [url])
        merged = DeltaTable(table)
        if merged.count() != count * FILE_ROWS + _NEW:
            raise RuntimeError("The merge lost or repeated rows.")
        merged.restore(version)
        size = count * FILE_ROWS * _ROW_BYTES
        yield {"workload": "merge", "arm": arm, "seconds": seconds, "peak": peak, "bytes": size}
    shutil.rmtree(table)


def _stored_rows(start):
    """As an append leaves them. Their text does not compress."""
    return pa.table(
        {
            "id": range(start, start + FILE_ROWS),
            "prompt": [os.urandom(_ROW_BYTES // 2).hex() for _ in range(FILE_ROWS)],
            "model_output": ["an answer"] * FILE_ROWS,
            "model_output_error": pa.nulls(FILE_ROWS, pa.string()),
        }
    )
