"""The task that turns each row's text into a vector."""

import binascii
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.engine.client import Engine
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Reply
from beam_llm.tasks.pooling import PoolingTask, model_config, result, send_trial
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.spec import GenerateSpec

# Not a list of fixed size: Delta has no such type, and Parquet's readers fail on a null one.
VECTOR_TYPE = pa.list_(pa.float32())


class EmbedTask(PoolingTask):
    """A table gets its vectors as one Arrow array for each block. Rows with no schema get NumPy arrays."""

    def __init__(self, spec: GenerateSpec, *, typed: bool) -> None:
        super().__init__(spec, typed=typed)
        self._is_typed = typed

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.name, VECTOR_TYPE)]

    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        vectors = [None if reply.error else read_vector(reply) for reply in replies]
        return [pa.array(vectors, VECTOR_TYPE) if self._is_typed else vectors]

    def _prompter(self, spec: GenerateSpec, fields: dict[str, Any]) -> Prompter:
        return super()._prompter(spec, embedding_fields(self.engine, fields, spec.dimensions))

    def _try(self, engine: Engine) -> None:
        try_embedding(engine, self.prompter.fields)

    def _rewrite(self, body: dict[str, Any]) -> Reply:
        return checked_reply(body)


def embedding_fields(engine: EngineSpec, fields: Mapping[str, Any], dimensions: int | None) -> dict[str, Any]:
    """All of a request but its text and model. Refuses `dimensions` that a managed model does not allow."""
    fields = {**fields, "encoding_format": "base64"}
    if dimensions is None:
        return fields
    if "dimensions" in fields:
        raise ConfigurationError("dimensions is also among the request's fields. Give it once.")
    if (config := model_config(engine)) is not None:
        name, sizes = engine.options.model_name, config.get("matryoshka_dimensions")
        if sizes and dimensions not in sizes:
            raise ConfigurationError(f"dimensions: {name} allows only {', '.join(map(str, sizes))}.")
        if not (sizes or config.get("is_matryoshka")):
            raise ConfigurationError(
                f"dimensions: the config of {name} does not allow shorter vectors. Leave it out. If it "
                'was trained for them, set vllm_server_kwargs={"hf-overrides": {"is_matryoshka": true}}.'
            )
    return {**fields, "dimensions": dimensions}


def try_embedding(engine: Engine, fields: Mapping[str, Any], **transport: Any) -> None:
    """Raises `ConfigurationError` unless every server gives a vector of the length asked for."""
    for reply in send_trial(engine, "embed", fields, rewrite=checked_reply, **transport):
        length = len(read_vector(reply))
        if length != (fields.get("dimensions") or length):
            raise ConfigurationError(
                f"The server ignores dimensions: a trial request got {length} numbers. Leave it out."
            )


def read_vector(reply: Reply) -> np.ndarray:
    """Raises `ValueError` for bad base64. A server that ignores `encoding_format` sends a list."""
    embedding = result(reply)["embedding"]
    if isinstance(embedding, str):
        embedding = np.frombuffer(binascii.a2b_base64(embedding, strict_mode=True), "<f4")
    return np.array(embedding, np.float32)


def checked_reply(body: dict[str, Any]) -> Reply:
    """One NaN in an index spoils every search, so such a vector fails its row."""
    try:
        vector = read_vector(Reply(body))
    except ValueError:
        return Reply(body, RowError("invalid_output", "the vector is not float32 numbers in base64."))
    if not np.isfinite(vector).all():
        return Reply(body, RowError("invalid_output", 'the vector has NaN or infinity. Try dtype="float32".'))
    # A copy, since orjson's result keeps a buffer many times its length.
    return Reply(body, text=bytes(memoryview(orjson.dumps(body))))
