"""Turns a survey of the input into a `Plan`."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import cast

from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.engine.command import user_flags
from beam_llm.engine.encoder import Encoder, find_model
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.inference.field_orders import field_orders
from beam_llm.inference.workload import Workload
from beam_llm.planning.advice import advise
from beam_llm.planning.capacity import find_capacity
from beam_llm.planning.lengths import measure_lengths
from beam_llm.planning.pooling import pooling_capacity
from beam_llm.planning.result import Plan
from beam_llm.planning.sample import Meter, sample_size, short_runs
from beam_llm.planning.sketch import Sketch
from beam_llm.planning.survey import Pending, Survey, take_survey
from beam_llm.planning.tree import largest_prefixes
from beam_llm.tasks.build import PromptTask
from beam_llm.tasks.prompts import columns_read


def make_plan(
    blocks: Iterable[Block], workload: Workload, checkpoint: Checkpoint | None, gpu_type: str | None
) -> tuple[Plan, Survey]:
    """`gpu_type` is None for this machine."""
    tasks = cast(Sequence[PromptTask], workload.tasks)
    engine, prompters = tasks[0].engine, [task.prompter for task in tasks]
    model = find_model(engine)
    capacity = find_capacity(engine.options, model, gpu_type)
    if engine.is_pooling:
        capacity = pooling_capacity(capacity, engine.options, model)
    encoders = {
        api: Encoder(own, model, api) for api, own in {t.prompter.api: t.engine for t in tasks}.items()
    }
    meter = Meter(prompters, [encoders[prompter.api] for prompter in prompters], capacity)
    survey = take_survey(blocks, workload, columns_read(prompters), checkpoint)
    notes = []
    if len({prompter.system and prompter.system.source for prompter in prompters}) > 1:
        notes.append(
            "The prompts' system prompts differ, so they share nothing after them. "
            "Give one system_prompt beside prompts, and put what differs at the end of each template."
        )
    if any(prompter.images for prompter in prompters):
        notes.append("An image counts only as its name, since its tokens depend on the model's processor.")
    if "tokenizer" in user_flags(engine.options):
        notes.append("Tokens are counted with the model's own tokenizer, not that of vllm_server_kwargs.")
    return _assess(survey, meter, workload, notes), survey


def _assess(survey: Survey, meter: Meter, workload: Workload, notes: Sequence[str]) -> Plan:
    requests, cache = survey.pending, meter.capacity.cache
    size = sample_size(requests)
    by_prefix = sorted(requests, key=attrgetter("adapter", "sort_key"))
    runs = short_runs(len(requests), size)
    best = meter.cost(by_prefix, runs)
    sketch = Sketch(meter, by_prefix, runs) if len(requests) > size else None

    def computed(order: Sequence[Pending]) -> float:
        return sketch.computed(order) if sketch else meter.cost(order, runs).computed

    in_input_order = computed(requests)
    if workload.batching.strategy == "off":
        planned = in_input_order
    elif workload.has_groups or len(workload.tasks) > 1 or workload.tasks[0].engine.is_pooling:
        planned = computed(sorted(requests, key=attrgetter("order_key")))
    else:
        planned = best.computed

    sample = {place: by_prefix[place] for run in runs for place in run.counted}
    lengths = measure_lengths(meter, requests, list(sample.values()))
    accepted = {place: each for place, request in sample.items() if (each := meter.accepted(request))}
    return Plan(
        example=_example(survey, meter),
        rows=survey.rows,
        requests=len(requests),
        duplicate_rows=sum(request.rows - 1 for request in requests),
        reused_rows=survey.reused_rows,
        invalid_rows=survey.errors.total(),
        spread=lengths.spread,
        max_model_len=meter.capacity.max_model_len,
        too_long_rows=lengths.too_long_rows,
        cramped_rows=lengths.cramped_rows,
        fitting_model_len=lengths.fitting_model_len,
        prefixes=largest_prefixes(accepted, cache.block_size, meter.encoders[0].decode),
        cache=cache,
        prompt_tokens=round(best.prompt_tokens),
        input_order_tokens=round(in_input_order),
        planned_tokens=round(planned),
        floor_tokens=round(best.floor if meter.capacity.can_cache else best.prompt_tokens),
        advice=tuple(advise(meter, requests, size // 4, workload.of_prompt)) if accepted else (),
        sampled=len(requests) > size or not survey.is_whole,
        notes=(*_notes(survey, meter, size), *notes),
        prompts=workload.prompt_names,
        field_order=field_orders(workload),
    )


def _example(survey: Survey, meter: Meter) -> str | None:
    try:
        return meter.render(survey.first)[0] if survey.first else None
    except RowError:
        return None


def _notes(survey: Survey, meter: Meter, size: int) -> Iterator[str]:
    for code, count in survey.errors.items():
        yield f"{count:,} rows would fail with {code}, such as: {survey.error_examples[code]}"
    if failures := meter.failures():
        yield f"The engine would reject at least {len(failures):,} requests, such as: {failures[0].message}"
    if not survey.is_whole:
        yield (
            f"Sampled: only the first {survey.rows:,} rows were read, and every figure is for those. "
            "The whole input may share more."
        )
    if len(survey.pending) > size:
        yield (
            f"Sampled: tokens are estimated from about {size:,} of {len(survey.pending):,} requests, "
            "in runs of neighbours so that shared prefixes stay together."
        )
