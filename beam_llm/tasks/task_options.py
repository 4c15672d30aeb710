"""The option `task`, and which of the other options each task can use."""

from typing import Literal

from pydantic import PositiveInt

from beam_llm.core.options import Options, OutputOptions, PromptOptions, SamplingOptions, option

_TEXT = ("prompt_column", "prompt_template", "prompt_template_file", "field_columns")
_OWN = {"embed": (*_TEXT, "dimensions"), "score": ("query_column", "document_column"), "classify": _TEXT}
_OF_EVERY_TASK = ("truncate_column", "extra_body", "output_column", "pk_column", "keep_columns")


class TaskOptions(Options):
    title = "Task"

    task: Literal["generate", "embed", "score", "classify"] = option(
        "generate", "What the model does with each row."
    )
    dimensions: PositiveInt | None = option(None, "Embed: shorter vectors, from a model that allows them.")
    query_column: str = option("query", "Score: the column that holds the query.")
    document_column: str = option("document", "Score: the column that holds the document.")


def unused_options(task: str) -> list[str]:
    """Those that would do nothing in `task`."""
    names = [name for name in TaskOptions.model_fields if name != "task"]
    if task == "generate":
        return names
    for group in (PromptOptions, SamplingOptions, OutputOptions):
        names += group.model_fields
    used = (*_OWN[task], *_OF_EVERY_TASK)
    return [name for name in (*names, "field_columns", "reasoning_parser") if name not in used]
