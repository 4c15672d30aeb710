"""Feeds mutated input to each parser of our own: python -m tests.fuzz [SECONDS] [--seed N] [--only NAME]

A parser may give rows, error rows or a clear refusal. Any other exception, or a hang, fails the run and
leaves the input in the file that it names.
"""

import argparse
import contextlib
import faulthandler
import functools
import gzip
import logging
import random
import shutil
import tempfile
import time
from pathlib import Path

from beam_llm.connectors.files import FileSource
from beam_llm.core.errors import ConfigurationError
from beam_llm.schemas.spark import from_ddl
from tests.connectors.files.helpers import chunked_blocks, skipped_in
from tests.connectors.support import rows_in

HANG_SECS = 20
_TABLE = 'Title\n\nid,prompt,\n1,"Café, ""two""\nlines",\n,\n2, "a \\"b\\"" ,x\r\n3,5" disk\n'
_OBJECTS = '{"id": 1, "prompt": "é\\n\\ud800"}\n// note\n{"id": 1e400, "prompt": {"a": [1, null, "]}"]}}\n'
_TOKENS = [
    *(bytes([byte]) for byte in b'",;\t|\n\r \\{}[]:<>()`#0\x00\x1a\xe9\xff'),
    *(b'""', b"\r\n", b"\xef\xbb\xbf", b"\xff\xfe", b"sep=;\n", b"```", b"prompt", b'"data":', b"array<"),
]


def read_file(format_, path, source):
    """Also checks that splitting changes nothing."""
    options = {"input_format": format_, "wanted": source.choice([[], ["prompt"], ["id", "prompt"]])}
    table = FileSource(str(path), **options, encoding=source.choice([None, None, None, "utf-16", "cp932"]))
    whole = list(table.blocks())
    split = list(chunked_blocks(table, 4 * max(source.randint(1, 16), path.stat().st_size // 64)))
    assert (repr(rows_in(split)), skipped_in(split)) == (repr(rows_in(whole)), skipped_in(whole))


def read_ddl(path, _):
    from_ddl(path.read_bytes().decode(errors="replace"))


def encoded(*texts):
    clean = [text.encode(name) for text in texts for name in ("utf-8", "utf-8", "cp1252", "utf-16")]
    return [*clean, gzip.compress(clean[0], mtime=0)]


PARSERS = {
    "csv": (functools.partial(read_file, "csv"), encoded(_TABLE, "prompt\na, b\n")),
    "tsv": (functools.partial(read_file, "tsv"), encoded(_TABLE.replace(",", "\t"))),
    "jsonl": (functools.partial(read_file, "jsonl"), encoded(_OBJECTS)),
    "json": (
        functools.partial(read_file, "json"),
        encoded(f"[{_OBJECTS}]", '{"n": 2, "data": [{"prompt": "a"},\n{"id": 2}], "m": {"0": []}}', "{}"),
    ),
    "txt": (functools.partial(read_file, "txt"), encoded("one\n\n twö \r\nthree")),
    "ddl": (
        read_ddl,
        [
            b"id int not null, `a b` decimal(9,2) comment 'x', tags array<struct<k: string, v: double>>",
            b"map<varchar(3) collate utf8_binary, interval day to second>",
        ],
    ),
}


def mutate(data, source):
    for _ in range(source.randint(1, 6)):
        start = source.randint(0, len(data))
        end = min(start + source.randint(0, 12), len(data))
        choices = [b"", source.choice(_TOKENS), source.randbytes(2), source.choice(_TOKENS) + data[start:end]]
        # Long repeats find recursion and quadratic time.
        repeats = source.choices([1, 3, 5000], [90, 9, 1])[0]
        data = data[:start] + source.choice([*choices, data[start:end]]) * repeats + data[end:]
    return data


def fuzz(name, folder, source, goes_on):
    """Gives the number of inputs tried."""
    parse, samples = PARSERS[name]
    path, tried = folder / f"input.{name}", 0
    while goes_on(tried):
        path.write_bytes(mutate(source.choice(samples), source))
        with contextlib.suppress(ConfigurationError):
            parse(path, source)
        tried += 1
    return tried


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=60, help="For each parser.")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--only", choices=PARSERS, action="append")
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="fuzz-"))
    logging.disable()
    print(f"Seed {arguments.seed}. A failing input stays in {folder}.")

    def goes_on(deadline, _):
        faulthandler.dump_traceback_later(HANG_SECS, exit=True)
        return time.monotonic() < deadline

    for name in arguments.only or PARSERS:
        until = functools.partial(goes_on, time.monotonic() + arguments.seconds)
        print(f"{name}: {fuzz(name, folder, random.Random(arguments.seed), until):,} inputs", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
