"""What a model can do, as far as its files tell. What they leave open, a trial request finds."""

import json
from collections.abc import Mapping
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import ModelOptions
from beam_llm.models import ResolvedModel, read_model_file

_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel")
# With one of these flags, the user has decided what vLLM makes of the model.
_CONVERTING_FLAGS = {"runner", "convert"}


def served_config(model: ResolvedModel, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The model's `config.json` as vLLM will see it."""
    overrides = flags.get("hf-overrides") or {}
    try:
        return {**model.config, **(json.loads(overrides) if isinstance(overrides, str) else overrides)}
    except (TypeError, ValueError):
        raise ConfigurationError("vllm_server_kwargs: hf-overrides must be a JSON object.") from None


def check_task(model: ResolvedModel, flags: Mapping[str, Any], task: str) -> None:
    """Raises `ConfigurationError` if the model is known to be for another task, or to be incomplete."""
    if task != "generate" and model.missing_modules:
        raise ConfigurationError(
            f"{model.name} lacks the folder {model.missing_modules[0]} that its modules.json names, so its "
            "results would be wrong. Download it again with the Hub in reach, or copy or stage it again."
        )
    kind, tasks = _kind(model, served_config(model, flags))
    if tasks and task not in tasks and _CONVERTING_FLAGS.isdisjoint(flags):
        choices = " or ".join(f'task="{each}"' for each in tasks)
        raise ConfigurationError(
            f'{model.name} is {kind}, and cannot do task="{task}". Set {choices}, or change model_name.'
        )


def pooling_length(model: ResolvedModel, options: ModelOptions, positions: int | None) -> int | None:
    """vLLM's default `max_model_len` for a pooling model: often less than its config's `positions`."""

    def setting(file: str, name: str) -> int | None:
        try:
            return int(json.loads(read_model_file(model, file, options) or "{}")[name])
        except (KeyError, TypeError, ValueError):
            return None

    if trained := setting("sentence_bert_config.json", "max_seq_length"):
        return trained
    if model.config.get("position_embedding_type") == "absolute":
        return min(
            filter(None, (positions, setting("tokenizer_config.json", "model_max_length"))), default=None
        )
    return positions


def _kind(model: ResolvedModel, config: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith("ForSequenceClassification"):
        if (labels := len(config.get("id2label") or ())) > 1:
            return f"a classifier of {labels} labels", ("classify",)
        return "a reranker or a classifier", ("score", "classify")
    if model.pooling is not None:
        return "an embedding model", ("embed", "score")
    return ("a text generator", ("generate",)) if architecture.endswith(_GENERATIVE) else ("", ())
