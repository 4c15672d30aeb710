"""vLLM's `LLM.generate`, on the file as it is or sorted. Sorted, it is the limit: no HTTP and no checks."""

import os
import time
from contextlib import contextmanager

from vllm import LLM, SamplingParams

from benchmarks.arms import read_rows, write_rows
from benchmarks.peers import Figures, engine_arguments


@contextmanager
def start(flags, warm_up_path):
    # For `LLM`, unlike a server, this setting would also stop it from tokenizing while the model runs.
    os.environ.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
    llm = LLM(**engine_arguments(flags))

    def answer(arm, input_path, output_path):
        if not llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache.")
        started = time.perf_counter()
        rows = list(read_rows(input_path))
        if arm == "sorted":
            rows.sort(key=lambda row: row["prompt"])
        params = [SamplingParams(temperature=0, **row["params"]) for row in rows]
        replies = llm.generate([row["prompt"] for row in rows], params, use_tqdm=False)
        write_rows(output_path, ({"prompt": r.prompt, "answer": r.outputs[0].text} for r in replies))
        return Figures(
            time.perf_counter() - started,
            sum(len(reply.prompt_token_ids) - reply.num_cached_tokens for reply in replies),
            llm.llm_engine.vllm_config.cache_config.block_size,
        )

    answer("generate", warm_up_path, os.devnull)
    yield answer
