"""A model handler that turns texts into vectors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from apache_beam.ml.inference.base import ModelHandler

from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.core.errors import RowError
from beam_llm.core.request import encode
from beam_llm.engine.client import engine_for
from beam_llm.engine.wire import ROUTES, Call, Reply
from beam_llm.handlers.failure import Failure
from beam_llm.handlers.vllm import EngineHandler
from beam_llm.tasks.embed import checked_reply, embedding_fields, read_vector, try_embedding
from beam_llm.tasks.pooling import checked_fields, length_key
from beam_llm.tasks.task_options import TaskOptions


class EmbeddingModelHandler(EngineHandler):
    """Embeds strings. A result's `inference` is a NumPy array of float32, or a `Failure`.

    Each batch goes out in lists of like lengths.

    Args:
        model_name: A Hugging Face id, a local or `gs://` folder, or `models:/name`.
        vllm_server_kwargs: More flags for `vllm serve`. None stands for a flag without a value.
        dimensions: Shorter vectors, from a model that allows them.
        prefix_batching_config: What `PrefixAwareRunInference` batches by.
        **kwargs: Beam's batch-size arguments, and the model and engine options.
    """

    api = "embed"

    def __init__(
        self,
        model_name: str,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        dimensions: int | None = None,
        prefix_batching_config: PrefixBatchingConfig | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs["vllm_server_kwargs"] = vllm_server_kwargs or None
        ModelHandler.__init__(self, **self._configure(model_name, prefix_batching_config, None, kwargs))
        self._options.refuse("reasoning_parser", because="with embeddings")
        self._dimensions = TaskOptions.parse(dimensions=dimensions).dimensions
        self._is_checked = False

    def _stock_attributes(self) -> dict[str, Any]:
        return {}

    def _split(self, inference_args: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, transport = super()._split(inference_args)
        return embedding_fields(self.spec, checked_fields("embed", fields), self._dimensions), transport

    def _check_engine(self, shared: Mapping[str, Any], transport: Mapping[str, Any]) -> None:
        if not self._is_checked:
            try_embedding(engine_for(self.spec), shared, **transport)
            self._is_checked = True

    def _order(self, batch: Sequence[Any]) -> Iterable[int]:
        return sorted(range(len(batch)), key=lambda at: length_key([str(batch[at])]))

    def _call(self, example: Any, shared: Mapping[str, Any], transport: Mapping[str, Any]) -> Call:
        if not isinstance(example, str):
            raise RowError("invalid_input", f"expected text, not {type(example).__name__}.")
        if not example.strip():
            raise RowError("invalid_input", "the text is empty.")
        body = encode({"input": example, **shared, "model": self.spec.options.model_name})
        return Call(ROUTES["embed"], body, rewrite=checked_reply, may_join=True, **transport)

    def _inference(self, example: Any, reply: Reply) -> Any:
        return Failure(reply.error) if reply.error else read_vector(reply)
