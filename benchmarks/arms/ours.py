"""The whole job that users run, with its checks, checkpoint and commit."""

from pathlib import Path

import beam_llm


def set_up():
    import beam_llm.connectors.files
    import beam_llm.job.prepare
    import beam_llm.job.run
    import beam_llm.tasks.generate  # noqa: F401


def job(input_path, output_path, model_name, urls, **more):
    options = {"endpoint": urls, "api": "completions", "params_column": "params", "max_error_rate": 0}
    beam_llm.run_inference(input_path, model_name, output_path, **options, **more)


def keyed_job(*task):
    job(*task, prefix_batching="keyed")


def checkpointed_job(input_path, *task):
    """Keeps its checkpoint beside the input, so that the next run on that input sends nothing."""
    job(input_path, *task, checkpoint_path=Path(input_path).with_suffix(".checkpoint"))
