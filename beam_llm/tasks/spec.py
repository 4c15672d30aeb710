"""The options of `Generate`, and the checks between their groups."""

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import (
    BatchingOptions,
    EngineOptions,
    Location,
    OutputOptions,
    PromptOptions,
    SamplingOptions,
    option,
)
from beam_llm.core.texts import read_text
from beam_llm.engine import hardware

if TYPE_CHECKING:
    from beam_llm.tasks.base import Task


class GenerateSpec(OutputOptions, BatchingOptions, EngineOptions, SamplingOptions, PromptOptions):
    title = "Resume"

    checkpoint_path: Location | None = option(
        None, "A folder that keeps every answer, so that a later run sends only what is new."
    )

    @model_validator(mode="after")
    def _check_generate(self) -> Self:
        if self.temperature == 0 and not self.params_column:
            self.refuse("top_p", "top_k", "min_p", because="at temperature 0, which never samples")
            if (self.n or 1) > 1:
                self.refuse("n", because="at temperature 0, where every answer is the same")
        if self.output_formatter is None:
            several = ["n"] if (self.n or 1) > 1 else []
            self.refuse("tools", *several, because="without an output_formatter to read the result")
        if self.api == "completions":
            self.refuse("tools", because='with api="completions"')
        if self.max_model_len and self.max_new_tokens >= self.max_model_len:
            raise ConfigurationError(
                f"max_new_tokens ({self.max_new_tokens}) leaves no room for a prompt in max_model_len "
                f"({self.max_model_len}). Lower the first or raise the second."
            )
        return self

    def tasks(self, *, typed: bool) -> "list[Task]":
        """What to ask of each row. `typed` says that every column needs a type, as in a table."""
        from beam_llm.tasks.generate import GenerateTask

        return [GenerateTask(self, typed=typed)]

    def machine(self) -> str:
        """The kind of GPU that the engine will get. Empty for none."""
        return ",".join(sorted({gpu.name for gpu in hardware.gpus()}))

    def text_of(self, name: str) -> str | None:
        """An option that may also come from a file, as `name` or as `name_file`."""
        path = getattr(self, f"{name}_file")
        return read_text(path, f"{name}_file") if path else getattr(self, name)
