"""Run an open LLM over every row of a table, with Apache Beam and vLLM."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from beam_llm.batching.config import PrefixBatchingConfig as PrefixBatchingConfig
    from beam_llm.batching.keys import ChatPrefixKeyFn as ChatPrefixKeyFn
    from beam_llm.batching.keys import PromptPrefixKeyFn as PromptPrefixKeyFn
    from beam_llm.batching.transform import BatchByPrefix as BatchByPrefix
    from beam_llm.cli.preview import preview as preview
    from beam_llm.connectors.delta import ReadFromDelta as ReadFromDelta
    from beam_llm.connectors.delta import WriteToDelta as WriteToDelta
    from beam_llm.core.errors import BeamLLMError as BeamLLMError
    from beam_llm.core.errors import ConfigurationError as ConfigurationError
    from beam_llm.core.errors import EngineError as EngineError
    from beam_llm.core.errors import JobError as JobError
    from beam_llm.core.errors import RowError as RowError
    from beam_llm.core.request import Request as Request
    from beam_llm.core.response import Response as Response
    from beam_llm.core.stream import Chunk as Chunk
    from beam_llm.handlers.embedding import EmbeddingModelHandler as EmbeddingModelHandler
    from beam_llm.handlers.failure import Failure as Failure
    from beam_llm.handlers.inference import PrefixAwareRunInference as PrefixAwareRunInference
    from beam_llm.handlers.vllm import ChatModelHandler as ChatModelHandler
    from beam_llm.handlers.vllm import CompletionsModelHandler as CompletionsModelHandler
    from beam_llm.inference.generate import Embed as Embed
    from beam_llm.inference.generate import Generate as Generate
    from beam_llm.job.handle import InferenceRun as InferenceRun
    from beam_llm.job.plan import plan as plan
    from beam_llm.job.run import run_inference as run_inference
    from beam_llm.tasks.formatters import output_formatter as output_formatter

# Each name is loaded on first use, since importing Beam takes seconds.
_MODULES = {
    "BatchByPrefix": "batching.transform",
    "BeamLLMError": "core.errors",
    "ChatModelHandler": "handlers.vllm",
    "ChatPrefixKeyFn": "batching.keys",
    "Chunk": "core.stream",
    "CompletionsModelHandler": "handlers.vllm",
    "ConfigurationError": "core.errors",
    "Embed": "inference.generate",
    "EmbeddingModelHandler": "handlers.embedding",
    "EngineError": "core.errors",
    "Failure": "handlers.failure",
    "Generate": "inference.generate",
    "InferenceRun": "job.handle",
    "JobError": "core.errors",
    "PrefixAwareRunInference": "handlers.inference",
    "PrefixBatchingConfig": "batching.config",
    "PromptPrefixKeyFn": "batching.keys",
    "ReadFromDelta": "connectors.delta",
    "Request": "core.request",
    "Response": "core.response",
    "RowError": "core.errors",
    "WriteToDelta": "connectors.delta",
    "output_formatter": "tasks.formatters",
    "plan": "job.plan",
    "preview": "cli.preview",
    "run_inference": "job.run",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
