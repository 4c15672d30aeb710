"""The task that gives each row a classifier's label, and the probability of each of its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import Reply
from beam_llm.tasks.labels import PROBABILITIES_TYPE
from beam_llm.tasks.pooling import PoolingTask, model_config, result, send_trial
from beam_llm.tasks.spec import GenerateSpec


class ClassifyTask(PoolingTask):
    """vLLM passes on the logits of a model whose config names no activation, as many cross-encoders' do.

    A trial finds that out, and then each reply is converted as it arrives.
    """

    def __init__(self, spec: GenerateSpec, *, typed: bool) -> None:
        super().__init__(spec, typed=typed)
        config = model_config(self.engine) or {}
        self._labels = {int(number): str(label) for number, label in (config.get("id2label") or {}).items()}
        self._wants_logits = self.prompter.fields.get("use_activation") is False
        self._converts_logits = False
        if config.get("problem_type") == "regression" and not self._wants_logits:
            raise ConfigurationError(
                f"{spec.model_name} is a regression model, whose outputs are not probabilities. "
                'To get them as they are, set extra_body={"use_activation": false}.'
            )

    def fields(self) -> list[pa.Field]:
        return [pa.field(self.name, pa.string()), pa.field(f"{self.name}_probabilities", PROBABILITIES_TYPE)]

    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        results = [None if reply.error else result(reply) for reply in replies]
        return [
            [each and (each.get("label") or self._label(int(np.argmax(each["probs"])))) for each in results],
            [each and self._named(each["probs"]) for each in results],
        ]

    def _label(self, number: int) -> str:
        """A server names only the likeliest label, so with `endpoint` the others have just their numbers."""
        return self._labels.get(number, str(number))

    def _named(self, probabilities: Sequence[float]) -> list[dict[str, Any]]:
        return [{"choice": self._label(at), "probability": float(p)} for at, p in enumerate(probabilities)]

    def _try(self, engine: Engine) -> None:
        fields = self.prompter.fields
        given, logits = (
            np.array(result(send_trial(engine, "classify", each)[0])["probs"], float)
            for each in (fields, {**fields, "use_activation": False})
        )
        # Two runs of one text differ a little, so the nearest form is taken, and not an equal one.
        forms = [_sigmoid(logits), _probabilities(logits), logits]
        nearest = min(forms, key=lambda form: np.abs(form - given).max())
        self._converts_logits = nearest is logits and not self._wants_logits

    def _rewrite(self, body: dict[str, Any]) -> Reply:
        if self._converts_logits:
            item = body["data"][0]
            item["probs"] = _probabilities(np.array(item["probs"], float)).tolist()
        return Reply(body)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _probabilities(logits: np.ndarray) -> np.ndarray:
    return _sigmoid(logits) if len(logits) == 1 else np.exp(logits - np.logaddexp.reduce(logits))
