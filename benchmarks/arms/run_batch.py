"""`vllm run-batch`: the command's own two steps, called apart so that the engine's start is not timed.

It takes only chat requests in OpenAI's batch format. Converting to that format and back is not timed.
"""

import asyncio
import os
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager

from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.run_batch import make_arg_parser, run_batch
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.arms import read_rows, write_rows
from benchmarks.peers import Figures, computed_tokens


@contextmanager
def start(flags, warm_up_path):
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as loop:
        files = ["-i", f"{folder}/requests.jsonl", "-o", f"{folder}/replies.jsonl"]
        arguments, _ = make_arg_parser(FlexibleArgumentParser()).parse_known_args([*flags, *files])
        stack = AsyncExitStack()
        client = build_async_engine_client(arguments, usage_context=UsageContext.OPENAI_BATCH_RUNNER)
        engine = loop.run(stack.enter_async_context(client))

        def answer(arm, input_path, output_path):
            rows = list(read_rows(input_path))
            write_rows(arguments.input_file, _requests(rows, arguments.served_model_name[0]))
            if not loop.run(engine.reset_prefix_cache()):
                raise RuntimeError("vLLM kept its prefix cache.")
            before, started = computed_tokens(), time.perf_counter()
            loop.run(run_batch(engine, arguments))
            seconds = time.perf_counter() - started
            write_rows(output_path, _answers(rows, read_rows(arguments.output_file)))
            return Figures(seconds, computed_tokens() - before, engine.vllm_config.cache_config.block_size)

        try:
            answer("run-batch", warm_up_path, os.devnull)
            yield answer
        finally:
            loop.run(stack.aclose())


def _requests(rows, model_name):
    for index, row in enumerate(rows):
        messages = [{"role": "user", "content": row["prompt"]}]
        body = {"model": model_name, "messages": messages, "temperature": 0, **row["params"]}
        yield {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body}


def _answers(rows, replies):
    for reply in replies:
        if reply["error"]:
            raise RuntimeError(f"A request failed: {reply['error']}")
        message = reply["response"]["body"]["choices"][0]["message"]
        yield {"prompt": rows[int(reply["custom_id"])]["prompt"], "answer": message["content"]}
