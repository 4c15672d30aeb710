"""Daft's `prompt` with its provider `vllm-prefix-caching`, which groups rows by prefix. Default buckets."""

import asyncio
import os
import time
from contextlib import contextmanager
from unittest import mock

import daft
from daft.execution import vllm as executors
from daft.functions import prompt
from vllm import SamplingParams

from benchmarks.arms import shared_params, write_rows
from benchmarks.peers import Figures, computed_tokens, engine_arguments


@contextmanager
def start(flags, warm_up_path):
    engine_args = engine_arguments(flags)
    model = engine_args.pop("model")
    executor = executors.LocalVLLMExecutor(model, engine_args, {})

    def running_executor(model, engine_args, generate_args):
        """Daft would start an engine for each query. It gets the one that is running instead."""
        executor.sampling_params, executor._finished_submitting = generate_args["sampling_params"], False
        return executor

    def answer(arm, input_path, output_path):
        if not asyncio.run_coroutine_threadsafe(executor.llm.reset_prefix_cache(), executor.loop).result():
            raise RuntimeError("vLLM kept its prefix cache.")
        before, started = computed_tokens(), time.perf_counter()
        column = prompt(
            daft.col("prompt"),
            provider="vllm-prefix-caching",
            model=model,
            generate_args={"sampling_params": SamplingParams(temperature=0, **shared_params(input_path))},
        )
        table = daft.read_json(input_path).select("prompt").with_column("answer", column)
        write_rows(output_path, table.to_pylist())
        seconds = time.perf_counter() - started
        return Figures(seconds, computed_tokens() - before, executor.llm.vllm_config.cache_config.block_size)

    try:
        with mock.patch.object(executors, "LocalVLLMExecutor", running_executor):
            answer("daft", warm_up_path, os.devnull)
            yield answer
    finally:
        executor.llm.shutdown()
