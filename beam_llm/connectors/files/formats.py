"""What a file's name says about its contents."""

import re

_BY_SUFFIX = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "txt": "txt",
    "parquet": "parquet",
}


def is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")


def format_of(path: str) -> str | None:
    """The format that the name ends in, before any `.gz`."""
    _, dot, suffix = path.lower().removesuffix(".gz").rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot else None


def input_format_of(path: str) -> str | None:
    """As `format_of`, with the endings that only an input can have."""
    if path.lower().endswith((".xlsx", ".xlsm")):
        return "excel"
    return format_of(re.sub(r"(?i)\.(zstd?|bz2|xz)$", "", path))
