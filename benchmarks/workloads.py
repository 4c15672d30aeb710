"""The benchmark's inputs: shuffled rows of `prompt` and `params`, the same on every run.

Prefixes are as short as they can be while they overflow the cache, since an unsorted arm computes
most of them for every row. A job that is compared with the limit takes it a little over 30 seconds.
"""

import itertools
import json
import random
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.small_model import TOKENIZER

XQUAD = "Answer the question from the passage.\n\nPassage {copy}: {context}\n\nQuestion: {question}\nAnswer:"


class Words:
    """Random text in which each word is one token for SmolLM2, and about one for other models."""

    def __init__(self):
        vocabulary = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
        words = [token[1:] for token in vocabulary["model"]["vocab"] if token.startswith("Ġ")]
        self._words = sorted(word for word in words if word.isascii() and word.isalpha())
        self._random = random.Random(0)

    def __call__(self, count):
        return "".join(f" {word}" for word in self._random.choices(self._words, k=count))


def tenants(count):
    words = Words()
    return _rows([prefix + words(16) for prefix in _repeated(lambda: words(128), 16, count)])


def rag(count):
    words = Words()
    system = words(128)
    return _rows([system + document + words(24) for document in _repeated(lambda: words(192), 8, count)])


def unique(count):
    words = Words()
    return _rows([words(60) for _ in range(count)])


def long_tail(count):
    words = Words()
    return _rows([words(16) for _ in range(count)], lambda index: 8 if index % 20 else 256)


def short(count):
    words = Words()
    shared = words(128)
    return _rows([shared + words(12) for _ in range(count)])


def xquad(path, count):
    """A number leads each copy of a passage, so that the copies share nothing but the instruction."""
    questions = read_lines(path)
    copies = (XQUAD.format(copy=copy, **row) for copy in itertools.count(1) for row in questions)
    return _rows(itertools.islice(copies, count))


def from_file(path, template, max_tokens):
    """`template` is in the form of `str.format`."""
    return _rows([template.format(**row) for row in read_lines(path)], lambda _: max_tokens, shuffle=False)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line.strip()]


def fixed_length(max_tokens=4):
    return {"max_tokens": max_tokens, "ignore_eos": True}


def _repeated(make, times, count):
    """`count` texts, of which every `times` are the same."""
    texts = [make() for _ in range(0, count, times)]
    return [texts[index // times] for index in range(count)]


def _rows(prompts, max_tokens=lambda _: 4, shuffle=True):
    rows = [{"prompt": prompt, "params": fixed_length(max_tokens(i))} for i, prompt in enumerate(prompts)]
    if shuffle:
        random.Random(0).shuffle(rows)
    return rows
