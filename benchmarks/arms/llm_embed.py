"""vLLM's `LLM.embed`: the whole file in one call, with no HTTP and no checks."""

import os
import time
from contextlib import contextmanager

import numpy as np
from vllm import LLM

from benchmarks.arms import read_rows, write_rows
from benchmarks.peers import Figures, engine_arguments


@contextmanager
def start(flags, warm_up_path):
    # For `LLM`, unlike a server, this setting would also stop it from tokenizing while the model runs.
    os.environ.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
    llm = LLM(**engine_arguments(flags))

    def answer(arm, input_path, output_path):
        started = time.perf_counter()
        rows = list(read_rows(input_path))
        replies = llm.embed([row["prompt"] for row in rows], use_tqdm=False)
        np.array([reply.outputs.embedding for reply in replies], np.float32)
        write_rows(output_path, rows[: len(replies)])
        return Figures(time.perf_counter() - started, sum(len(r.prompt_token_ids) for r in replies), 0)

    answer("embed", warm_up_path, os.devnull)
    yield answer
