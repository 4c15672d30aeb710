"""From a job's options to its tasks, with the checks that need their templates and engines."""

from beam_llm.core.errors import ConfigurationError
from beam_llm.tasks.classify import ClassifyTask
from beam_llm.tasks.embed import EmbedTask
from beam_llm.tasks.formatters import load_formatter
from beam_llm.tasks.generate import GenerateTask
from beam_llm.tasks.labels import LabelTask
from beam_llm.tasks.pooling import PoolingTask
from beam_llm.tasks.score import ScoreTask
from beam_llm.tasks.several import naming_prompt
from beam_llm.tasks.spec import GenerateSpec

PromptTask = GenerateTask | PoolingTask
"""A task that has a `prompter`, as all of ours do."""

_TASKS: dict[str, type[PromptTask]] = {
    "generate": GenerateTask,
    "embed": EmbedTask,
    "score": ScoreTask,
    "classify": ClassifyTask,
}
_FIELDS_UNUSED = "field_columns would do nothing. Write {{ fields }} in prompt_template where they go."


def build_tasks(spec: GenerateSpec, *, typed: bool) -> list[PromptTask]:
    tasks = _for_prompts(spec, typed) if spec.prompts else [_task(spec, typed)]
    if spec.field_columns and not any(task.prompter.field_columns for task in tasks):
        raise ConfigurationError(_FIELDS_UNUSED)
    return tasks


def _task(spec: GenerateSpec, typed: bool) -> PromptTask:
    return (LabelTask if spec.choice_probabilities else _TASKS[spec.task])(spec, typed=typed)


def _for_prompts(spec: GenerateSpec, typed: bool) -> list[PromptTask]:
    if spec.output_formatter is not None:  # Loaded once, however many prompts take it.
        spec = spec.model_copy(update={"output_formatter": load_formatter(spec.output_formatter)})
    tasks: list[PromptTask] = []
    for name, alone in spec.prompt_specs().items():
        with naming_prompt(name):
            tasks.append(task := _task(alone, typed))
            if (spec.prompts or {})[name].get("field_columns") and not task.prompter.field_columns:
                raise ConfigurationError(_FIELDS_UNUSED)
            _check_same_engine(task, tasks[0])
    _check_logprobs([task for task in tasks if isinstance(task, GenerateTask)])
    return tasks


def _check_logprobs(tasks: list[GenerateTask]) -> None:
    """In a step that has a label request, vLLM 0.32 gives every request only the label tokens' values."""
    label = next((task.output.name for task in tasks if isinstance(task, LabelTask)), None)
    if label and (other := next((task.output.name for task in tasks if task.output.has_logprobs), None)):
        raise ConfigurationError(
            f'vLLM would give prompt "{other}" wrong logprobs beside the choice_probabilities of prompt '
            f'"{label}". Run them as two jobs.'
        )


def _check_same_engine(task: PromptTask, first: PromptTask) -> None:
    if task.engine.server_key == first.engine.server_key:
        return
    if task.engine.chat_template != first.engine.chat_template:
        cause, cure = "their chat templates differ", "Give one chat_template beside prompts"
    else:
        cause, cure = "only one of them can run with a reasoning parser", 'Set reasoning_parser="none"'
    name = first.fields()[0].name
    raise ConfigurationError(
        f'it needs another engine than prompt "{name}", since {cause}. {cure}, or run two jobs.'
    )
