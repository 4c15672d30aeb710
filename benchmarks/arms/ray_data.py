"""Ray Data's vLLM processor. It starts an engine for each dataset, and that wait is not timed."""

import asyncio
import math
import time
from contextlib import contextmanager, suppress

import psutil
import ray
from ray.data.llm import build_processor, vLLMEngineProcessorConfig
from ray.llm._internal.batch.stages.vllm_engine_stage import vLLMEngineStageUDF
from transformers import AutoConfig  # noqa: F401  build_processor would import it while it is timed.

from benchmarks.arms import read_rows, write_rows
from benchmarks.peers import Figures, computed_tokens, engine_arguments

BATCH_SIZE = 64


class _MeasuredStage(vLLMEngineStageUDF):
    """Ray's engine stage. It warms up first, and adds to each row when it was ready and what it computed."""

    def __init__(self, *arguments, warm_up_rows, **keywords):
        super().__init__(*arguments, **keywords)
        self._warm_up_rows, self._warming = warm_up_rows, None

    async def udf(self, batch):
        self._warming = self._warming or asyncio.create_task(self._warm_up())
        ready, before = await self._warming
        block_size, left = self.llm.engine.vllm_config.cache_config.block_size, len(batch)
        async for row in super().udf(batch):
            left -= 1
            computed = 0 if left else computed_tokens() - before  # Read once a batch.
            yield {**row, "ready": ready, "computed": computed, "block_size": block_size}

    async def _warm_up(self):
        rows = ({**row, self.IDX_IN_BATCH_COLUMN: 0} for row in self._warm_up_rows)
        await asyncio.gather(*map(self.llm.generate_async, rows))
        if not await self.llm.engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache.")
        return time.monotonic(), computed_tokens()


@contextmanager
def start(flags, warm_up_path):
    engine_kwargs = engine_arguments(flags)
    model = engine_kwargs.pop("model")

    def answer(arm, input_path, output_path):
        started = time.monotonic()
        with _cluster():
            processor = _processor(model, engine_kwargs, warm_up_path)
            blocks = math.ceil(sum(1 for _ in read_rows(input_path)) / BATCH_SIZE)
            table = processor(ray.data.read_json(input_path, lines=True, override_num_blocks=blocks))
            submitted = time.monotonic()
            rows = list(table.iter_rows())
            write_rows(output_path, ({"prompt": row["prompt"], "answer": row["answer"]} for row in rows))
            seconds = submitted - started + time.monotonic() - rows[0]["ready"]
        return Figures(float(seconds), int(max(row["computed"] for row in rows)), int(rows[0]["block_size"]))

    yield answer


@contextmanager
def _cluster():
    """`ray.shutdown` can leave the engine's actor running, where it would slow the next arm."""
    ray.init(include_dashboard=False)
    try:
        yield
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _processor(model, engine_kwargs, warm_up_path):
    # Nested, so that Ray sends their code, and its workers need not import this module and vLLM.
    def request(row):
        return {"prompt": row["prompt"], "sampling_params": {"temperature": 0, **row["params"]}}

    def answer(row):
        figures = {name: row[name] for name in ("ready", "computed", "block_size")}
        return {"prompt": row["prompt"], "answer": row["generated_text"], **figures}

    config = vLLMEngineProcessorConfig(
        model_source=model,
        engine_kwargs=dict(engine_kwargs),
        batch_size=BATCH_SIZE,
        # The engine tokenizes and detokenizes. Each of these stages would hold a core for an actor.
        chat_template_stage=False,
        tokenize_stage=False,
        detokenize_stage=False,
        log_engine_metrics=False,
    )
    processor = build_processor(config, preprocess=request, postprocess=answer)
    stage = processor.get_stage_by_name("vLLMEngineStage")
    stage.fn = _MeasuredStage
    if "GPU" not in ray.cluster_resources():
        stage.map_batches_kwargs.update(num_gpus=0, num_cpus=1)  # Otherwise it waits for a GPU forever.
    stage.fn_constructor_kwargs["warm_up_rows"] = [request(row) for row in read_rows(warm_up_path)]
    return processor
