"""The task that gives every one of `output_choices` a probability, from one step of the model."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.request import encode
from beam_llm.core.response import first_choice
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import Call, Reply
from beam_llm.tasks.base import EncodedRequest
from beam_llm.tasks.canary import THINKING_SWITCHES
from beam_llm.tasks.generate import EncodedFields, GenerateTask
from beam_llm.tasks.label_tokens import LabelTokens, check_choices, label_tokens
from beam_llm.tasks.spec import GenerateSpec

PROBABILITIES_TYPE = pa.list_(pa.struct([("choice", pa.string()), ("probability", pa.float64())]))
# Request fields that shape or constrain sampling, or that this task sets itself.
_CONFLICTING = frozenset(
    """
    allowed_token_ids bad_words echo frequency_penalty length_penalty logit_bias logprob_token_ids logprobs
    max_completion_tokens min_p min_tokens n presence_penalty prompt_logprobs repetition_penalty
    response_format return_tokens_as_token_ids stop stop_token_ids structured_outputs temperature
    tool_choice tools top_k top_logprobs top_p use_beam_search
    """.split()  # noqa: SIM905
)
_NEUTRAL = (("temperature", 0), ("n", 1))
_NEVER_SAMPLES = "with choice_probabilities, which samples nothing"


class LabelTask(GenerateTask):
    """Reads each choice's probability from the log-probabilities of the tokens that start it.

    Only a server knows those tokens, and a job whose answers are all stored starts none. So fingerprints
    hold the choices, token ids are added as a request is sent, and its reply is rewritten as it arrives.
    """

    def __init__(self, spec: GenerateSpec, *, typed: bool) -> None:
        super().__init__(spec, typed=typed)
        assert self.output.schema and self.output.schema.choices
        self._choices = self.output.schema.choices
        check_choices(self._choices)
        if self._listener:
            raise ConfigurationError(
                "choice_probabilities leaves nothing to stream. Use an output_formatter without stream=True."
            )
        fields = {name: value for name, value in self.prompter.fields.items() if name != "structured_outputs"}
        if names := _conflicts(fields):
            raise ConfigurationError(f"{names} would do nothing {_NEVER_SAMPLES}. Leave it out.")
        # `call` replaces the last field.
        fields |= {"max_tokens": 1, "choice_probabilities": self._choices}
        self.prompter = dataclasses.replace(self.prompter, fields=fields)
        self._placeholder = encode({"choice_probabilities": self._choices})[1:-1]
        self._tokens: LabelTokens | None = None

    def fields(self) -> list[pa.Field]:
        return [*super().fields(), pa.field(f"{self.output.name}_probabilities", PROBABILITIES_TYPE)]

    def encode_fields(self, params: Mapping[str, Any]) -> EncodedFields:
        if names := _conflicts(params):
            raise RowError("invalid_input", f"{names} would do nothing {_NEVER_SAMPLES}. Leave it out.")
        if switches := params.keys() & THINKING_SWITCHES:
            raise RowError(
                "invalid_input",
                f"a row's own {min(switches)} could start thinking, which choice_probabilities cannot "
                "follow. Set it for the whole job.",
            )
        return super().encode_fields({**params, "max_tokens": 1})

    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        return [*super().columns(rows, replies), list(map(self._probabilities, replies))]

    def check_engine(self, engine: Engine) -> None:
        self.prompter.check_engine(engine)
        self._tokens = label_tokens(engine, self.prompter, self._choices)

    def call(self, request: EncodedRequest) -> Call:
        assert self._tokens
        start, _, end = request.body.rpartition(self._placeholder)
        call = super().call(request)
        call.body, call.rewrite = b"".join((start, self._tokens.json_members, end)), self._rewrite
        return call

    def _rewrite(self, body: dict[str, Any]) -> Reply:
        """The reply of a model for which each choice is one token, and which has no other tokens."""
        assert self._tokens
        if (logprobs := self._tokens.choice_logprobs(body)) is None:
            return Reply(body, RowError("invalid_output", "the reply lacks the choices' log-probabilities."))
        label = max(logprobs, key=logprobs.__getitem__)
        top = [{"token": choice, "logprob": logprob} for choice, logprob in logprobs.items()]
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": label},
            "logprobs": {"content": [{"token": label, "logprob": logprobs[label], "top_logprobs": top}]},
            "finish_reason": "stop",
        }
        return Reply({**body, "choices": [choice]})

    def _probabilities(self, reply: Reply) -> list[dict[str, Any]] | None:
        if reply.error:
            return None
        top = first_choice(reply.body or {}).raw["logprobs"]["content"][0]["top_logprobs"]
        return [{"choice": each["token"], "probability": math.exp(each["logprob"])} for each in top]


def _conflicts(fields: Mapping[str, Any]) -> str:
    return " and ".join(
        item[0] for item in fields.items() if item[0] in _CONFLICTING and item not in _NEUTRAL
    )
