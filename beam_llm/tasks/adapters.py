"""The options `adapters` and `adapter_column`: sends each row's requests to the adapter that it names."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from beam_llm.batching.prompts import HASH_BYTES
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.hashing import digest
from beam_llm.core.request import encode
from beam_llm.engine.adapters import pin_adapters
from beam_llm.models.adapters import Adapter
from beam_llm.tasks.base import EncodedRequest, Task
from beam_llm.tasks.spec import GenerateSpec
from beam_llm.tasks.values import is_null

Requests = Sequence[EncodedRequest | RowError]
_NO_NAME = ("", "<NA>")  # The second is pandas' null.


@dataclasses.dataclass(frozen=True)
class AdapterPicker:
    """Tasks build their requests for the base model, and this sends them to each row's adapter instead."""

    adapters: Mapping[str, Adapter]
    model_name: str
    column: str | None
    """None gives every row the only adapter."""
    field: str | None = None
    """If the column holds objects, the one of their fields that has the name."""

    @classmethod
    def attach(cls, spec: GenerateSpec, tasks: Sequence[Task]) -> Self | None:
        """Pins the job's adapters, if it has any, and adds them to the tasks' engine."""
        if not spec.adapters:
            return None
        if tasks[0].engine.is_pooling:
            raise ConfigurationError(
                "adapters serve only generation. Merge the adapter into its model, and name that model."
            )
        column, field = ("body", "model") if spec.is_openai_batch else (spec.adapter_column, None)
        if column is None and len(spec.adapters) > 1:
            raise ConfigurationError("with several adapters, give adapter_column to say which each row gets.")
        adapters = pin_adapters(tasks[0].engine, spec.adapters)
        for task in tasks:
            task.engine = dataclasses.replace(task.engine, adapters=adapters)
        return cls({adapter.name: adapter for adapter in adapters}, spec.model_name, column, field)

    def input_columns(self) -> dict[str, str]:
        return {self.column: "adapter_column"} if self.column else {}

    def apply(self, rows: Block, by_task: Sequence[Requests]) -> list[Requests]:
        """Each request with its adapter in the body and the fingerprint, and leading the sort key."""
        if self.column:
            picked = list(map(self._pick, rows.column(self.column)))
        else:
            picked = [next(iter(self.adapters.values())) for _ in range(len(rows))]
        return [list(map(self._address, requests, picked)) for requests in by_task]

    def _pick(self, value: Any) -> Adapter | RowError | None:
        """None for the base model."""
        if self.field:
            value = value.get(self.field) if isinstance(value, dict) else None
        name = "" if is_null(value) else str(value).strip()
        if isinstance(value, float):  # As pandas holds a column of integers that has a null.
            name = name.removesuffix(".0")
        if name in self.adapters or name in (*_NO_NAME, self.model_name):
            return self.adapters.get(name)
        name, known = name[:200], ", ".join(self.adapters)[:500]
        return RowError(
            "invalid_input",
            f'"{self.field or self.column}" is "{name}", which is neither an adapter nor model_name.'
            f"{did_you_mean(name, self.adapters)} (adapters: {known})",
        )

    def _address(
        self, request: EncodedRequest | RowError, adapter: Adapter | RowError | None
    ) -> EncodedRequest | RowError:
        if isinstance(request, RowError):
            return request
        if isinstance(adapter, RowError):
            return adapter
        if adapter is None:  # It keeps the fingerprint that it has in a job without adapters.
            return request._replace(sort_key=bytes(HASH_BYTES) + request.sort_key)
        start, base, end = request.body.rpartition(_model_field(self.model_name))
        assert base
        weights = digest(adapter.identity.encode())
        return request._replace(
            fingerprint=digest(request.fingerprint + weights),
            body=b"".join((start, _model_field(adapter.served_name), end)),
            sort_key=weights[:HASH_BYTES] + request.sort_key,
        )


@functools.cache
def _model_field(name: str) -> bytes:
    return encode({"model": name})[1:-1]
