"""The whole job that users run, with its checks, checkpoint and commit."""

from pathlib import Path

import beam_llm
from benchmarks import features


def set_up():
    import beam_llm.connectors.files
    import beam_llm.job.field_order
    import beam_llm.job.prepare
    import beam_llm.job.run
    import beam_llm.tasks.build
    import beam_llm.tasks.generate  # noqa: F401


def job(input_path, output_path, model_name, urls, **more):
    options = {"endpoint": urls, "api": "completions", "params_column": "params", "max_error_rate": 0}
    beam_llm.run_inference(input_path, model_name, output_path, **options, **more)


def keyed_job(*task):
    job(*task, prefix_batching="keyed")


def checkpointed_job(input_path, *task):
    """Keeps its checkpoint beside the input, so that the next run on that input sends nothing."""
    job(input_path, *task, checkpoint_path=Path(input_path).with_suffix(".checkpoint"))


def embed(input_path, output_path, model_name, urls):
    beam_llm.run_inference(input_path, model_name, output_path, endpoint=urls, task="embed", max_error_rate=0)


def merge(*task):
    job(*task, table_operation="merge", pk_column="id")


def four_prompts(*task):
    job(*task, prompts={name: {"prompt_template": text} for name, text in features.PROMPTS.items()})


def four_jobs(input_path, output_path, *engine):
    *others, last = features.PROMPTS.values()
    for number, template in enumerate(others):
        job(input_path, Path(output_path).with_stem(f"other-{number}"), *engine, prompt_template=template)
    job(input_path, output_path, *engine, prompt_template=last)


def best_order(*task):
    job(*task, prompt_template=features.FIELDS_TEMPLATE, field_columns=list(features.WORST_ORDER))


def given_order(*task):
    job(*task, prompt_template=features.field_lines(features.WORST_ORDER))


def constrained_labels(input_path, output_path, model_name, urls, **more):
    options = {"prompt_template": features.LABEL_TEMPLATE, "output_choices": list(features.CHOICES), **more}
    beam_llm.run_inference(
        input_path, model_name, output_path, endpoint=urls, output_column="label", max_error_rate=0, **options
    )


def label_probabilities(*task):
    constrained_labels(*task, choice_probabilities=True)
