"""The options of `Generate`, and the checks between their groups."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, field_validator, model_validator

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import (
    AdapterOptions,
    BatchingOptions,
    EngineOptions,
    Location,
    Names,
    Options,
    OutputOptions,
    PromptOptions,
    SamplingOptions,
    option,
)
from beam_llm.core.texts import read_text
from beam_llm.engine import hardware
from beam_llm.tasks.several import PROMPT_OPTIONS, check_names, naming_prompt, read_prompts, with_defaults
from beam_llm.tasks.task_options import TaskOptions, unused_options

if TYPE_CHECKING:
    from beam_llm.tasks.base import Task


class SharingOptions(Options):
    title = "Several prompts and fields"

    prompts: Annotated[dict[str, dict[str, Any]], BeforeValidator(read_prompts)] | None = option(
        None,
        "Several prompts a row: each output column's name, with its prompt, sampling and output options.",
    )
    field_columns: Names | None = option(
        None, "Columns that a template shows as `{{ fields }}`, in the order that computes least."
    )

    @field_validator("field_columns")
    @classmethod
    def _check_field_columns(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names or "" in names or len(set(names)) < len(names):
            raise ValueError("expected the names of one or more columns, each once")
        return names


class GenerateSpec(
    OutputOptions,
    BatchingOptions,
    AdapterOptions,
    EngineOptions,
    SamplingOptions,
    SharingOptions,
    PromptOptions,
    TaskOptions,
):
    title = "Resume"

    checkpoint_path: Location | None = option(
        None, "A folder that keeps every answer, so that a later run sends only what is new."
    )

    @model_validator(mode="after")
    def _check_generate(self) -> Self:
        self.refuse(*unused_options(self.task), because=f'with task="{self.task}"')
        if self.prompts:
            self.refuse("output_column", because="with prompts, whose names are the output columns")
            self.prompt_specs()
            return self
        if self.temperature == 0 and not self.params_column:
            self.refuse("top_p", "top_k", "min_p", because="at temperature 0, which never samples")
            if (self.n or 1) > 1:
                self.refuse("n", because="at temperature 0, where every answer is the same")
        if self.output_formatter is None:
            several = ["n"] if (self.n or 1) > 1 else []
            self.refuse("tools", *several, because="without an output_formatter to read the result")
        if self.api == "completions":
            self.refuse("tools", because='with api="completions"')
        has_limit = self.task == "generate" and not self.is_openai_batch
        if has_limit and self.max_model_len and self.max_new_tokens >= self.max_model_len:
            raise ConfigurationError(
                f"max_new_tokens ({self.max_new_tokens}) leaves no room for a prompt in max_model_len "
                f"({self.max_model_len}). Lower the first or raise the second."
            )
        return self

    def refuse(self, *names: str, because: str) -> None:
        """With `prompts`, a default is judged in each prompt, beside that prompt's own options."""
        super().refuse(*(n for n in names if not (self.prompts and n in PROMPT_OPTIONS)), because=because)

    def prompt_specs(self) -> "dict[str, GenerateSpec]":
        """For each of `prompts`, the job that asks it alone."""
        prompts, known = self.prompts or {}, type(self).model_fields
        job = {name: getattr(self, name) for name in self.given(*GenerateSpec.model_fields)}
        specs = {}
        for name, options in with_defaults(prompts, {**job, "prompts": None}).items():
            with naming_prompt(name):
                check_names(prompts[name], known)
                alone = GenerateSpec.parse(**options, output_column=name)
            # Of this spec's class, which knows the workers' GPUs.
            others = {key: getattr(self, key) for key in known if key not in GenerateSpec.model_fields}
            specs[name] = type(self).model_construct(alone.model_fields_set, **dict(alone), **others)
        return specs

    def tasks(self, *, typed: bool) -> "list[Task]":
        """What to ask of each row. `typed` says that every column needs a type, as in a table."""
        from beam_llm.tasks.build import build_tasks

        return list(build_tasks(self, typed=typed))

    @property
    def is_openai_batch(self) -> bool:
        """Whether each row is a whole request, as only a job's input can be."""
        return False

    def machine(self) -> str:
        """The kind of GPU that the engine will get. Empty for none."""
        return ",".join(sorted({gpu.name for gpu in hardware.gpus()}))

    def text_of(self, name: str) -> str | None:
        """An option that may also come from a file, as `name` or as `name_file`."""
        path = getattr(self, f"{name}_file")
        return read_text(path, f"{name}_file") if path else getattr(self, name)
