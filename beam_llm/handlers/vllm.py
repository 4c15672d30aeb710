"""Drop-in replacements for Beam's two vLLM handlers."""

import asyncio
import copy
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import pydantic
from apache_beam.ml.inference.base import ModelHandler, PredictionResult
from openai.types import Completion
from openai.types.chat import ChatCompletion

from beam_llm.batching.batches import Batch
from beam_llm.batching.config import PrefixBatchingConfig, as_config
from beam_llm.batching.prompts import prompt_bytes, prompt_of, sort_key
from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.options import EngineOptions
from beam_llm.core.request import STREAM_FIELDS, Request, as_messages, encode, flatten_params, row_params
from beam_llm.core.response import Response, sum_tokens
from beam_llm.core.texts import read_text
from beam_llm.engine.client import engine_for
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import ROUTES, Call, Reply
from beam_llm.handlers.failure import Failure
from beam_llm.handlers.server import ModelServer
from beam_llm.handlers.stock import VLLMChatModelHandler, VLLMCompletionsModelHandler
from beam_llm.tasks.formatters import load_formatter

_LOGGER = logging.getLogger("beam_llm")
_BATCH_ARGUMENTS = (
    "min_batch_size",
    "max_batch_size",
    "max_batch_duration_secs",
    "max_batch_weight",
    "element_size_fn",
    "batch_length_fn",
    "batch_bucket_boundaries",
)
# What the OpenAI client takes beside the request's fields, by its name in `Call`.
_TRANSPORT_ARGUMENTS = {"timeout": "timeout", "extra_headers": "headers", "extra_query": "query"}


class EngineHandler(ModelHandler):
    """What all handlers do: turn examples into calls, and replies into inferences."""

    api: str
    """The name of its route."""
    is_ordered = False
    """Whether `PrefixAwareRunInference` feeds it."""
    _reply_type: Any
    _initial_attributes: dict[str, Any]
    _chat_template_path: str | None = None
    _advised = False

    def _configure(
        self,
        model_name: str,
        config: Any,
        formatter: Any,
        arguments: dict[str, Any],
    ) -> dict[str, Any]:
        """Takes our arguments, and gives back those that are the stock handler's."""
        for name in ("use_dynamo", "dynamo_frontend_kwargs"):
            if arguments.pop(name, None):
                raise ConfigurationError(f"{name} is not supported. Run Dynamo yourself, and pass endpoint.")
        if arguments.pop("autoscaling_config", None) is not None:
            _LOGGER.warning(
                "autoscaling_config has no effect: this handler publishes no load to the autoscaler."
            )
        stock = {name: arguments.pop(name) for name in _BATCH_ARGUMENTS if name in arguments}
        self._options = EngineOptions.parse(model_name=model_name, **arguments)
        self.prefix_batching_config = None if config is None else as_config(config)
        self.formatter = None if formatter is None else load_formatter(formatter)
        return stock

    @functools.cached_property
    def spec(self) -> EngineSpec:
        template = self._chat_template_path and read_text(self._chat_template_path, "chat_template_path")
        return EngineSpec.resolve(self._options, self.api, template)

    def load_model(self) -> ModelServer:
        self._refuse_changed_attributes()
        return ModelServer(self.spec, self.api)

    def _stock_attributes(self) -> dict[str, Any]:
        """Beam's handlers read these as the server starts, so a subclass may set them later."""
        return {name: copy.copy(getattr(self, name)) for name in ("_model_name", "_vllm_server_kwargs")}

    def _refuse_changed_attributes(self) -> None:
        for name, value in self._stock_attributes().items():
            if value != self._initial_attributes[name]:
                raise ConfigurationError(
                    f"{type(self).__name__} changes self.{name}, which would do nothing. "
                    f"Pass {name[1:]} to super().__init__() instead."
                )

    def share_model_across_processes(self) -> bool:
        """The server is shared through its supervisor, with no proxy between us and it."""
        return False

    def validate_inference_args(self, inference_args: Mapping[str, Any] | None) -> None:
        """Beam calls this as it builds the pipeline, so it is also when the model is pinned."""
        shared, _ = self._split(inference_args)
        self._refuse_changed_attributes()
        self.spec = self.spec.for_requests(shared)

    def batch_elements_kwargs(self) -> Mapping[str, Any]:
        # Most embedding models cache no prefix.
        if self._sorts and self.api != "embed" and not self.is_ordered and not EngineHandler._advised:
            EngineHandler._advised = True
            _LOGGER.warning(
                "RunInference orders prompts within each batch only. To compute each shared prefix "
                "once, use beam_llm.PrefixAwareRunInference in its place."
            )
        return super().batch_elements_kwargs()

    def run_inference(
        self, batch: Sequence[Any], model: ModelServer, inference_args: Mapping[str, Any] | None = None
    ) -> Iterable[PredictionResult]:
        # Only a subclass's coroutine gets a loop, since a notebook's thread already runs one.
        if type(self)._async_run_inference is not EngineHandler._async_run_inference:
            return asyncio.run(self._async_run_inference(batch, model, inference_args))
        done, results = self._submit(batch, model, inference_args)
        done.result()
        return results()

    async def _async_run_inference(
        self, batch: Sequence[Any], model: ModelServer, inference_args: Mapping[str, Any] | None = None
    ) -> Iterable[PredictionResult]:
        """The hook that subclasses of Beam's handlers override."""
        done, results = self._submit(batch, model, inference_args)
        try:
            await asyncio.shield(asyncio.wrap_future(done))
        finally:
            engine_for(self.spec).cancel([done])  # If the subclass gave up waiting.
        return results()

    def _submit(
        self, batch: Sequence[Any], model: object, inference_args: Mapping[str, Any] | None
    ) -> tuple[Future[None], Callable[[], list[PredictionResult]]]:
        """Sends the batch. Once the future is done, the function gives the results."""
        if type(model).__name__ == "_VLLMModelServer":
            raise ConfigurationError(
                f"{type(self).__name__}.load_model() starts Beam's vLLM server, which this handler would "
                "not use. Return super().load_model() instead."
            )
        shared, transport = self._split(inference_args)
        self._check_engine(shared, transport)
        calls: dict[int, Call] = {}
        replies: dict[int, Reply] = {}
        for index in self._order(batch) if self._sorts else range(len(batch)):
            try:
                calls[index] = self._call(batch[index], shared, transport)
            except RowError as error:
                replies[index] = Reply(error=error)
        sent = list(calls)

        def results() -> list[PredictionResult]:
            progress.count({"requests": len(sent), **sum_tokens(replies[index].body for index in sent)})
            return [PredictionResult(x, self._inference(x, replies[i])) for i, x in enumerate(batch)]

        # Under a keyed handler of several models, `model` is a proxy to another process.
        engine = engine_for(self.spec)
        done = engine.submit(list(calls.values()), lambda at, reply: replies.update({sent[at]: reply}))
        return done, results

    def _check_engine(self, shared: Mapping[str, Any], transport: Mapping[str, Any]) -> None:
        """Raises `ConfigurationError` if the engine would fail every request."""

    def _order(self, batch: Sequence[Any]) -> Iterable[int]:
        """The batch's indices, in the order of sending."""
        if isinstance(batch, Batch):  # Already in order.
            return range(len(batch))
        return sorted(range(len(batch)), key=lambda at: sort_key(prompt_bytes(prompt_of(batch[at])) or b""))

    def _call(self, example: Any, shared: Mapping[str, Any], transport: Mapping[str, Any]) -> Call:
        """Raises `RowError`."""
        request = example if isinstance(example, Request) else Request(example)
        fields, prompt = {**shared, **row_params(request.params, self.api)}, request.prompt
        if self.api == "chat":
            if (messages := as_messages(prompt)) is None:
                raise RowError("invalid_input", f"expected a list of messages, not {_describe(prompt)}.")
            body: dict[str, Any] = {"messages": messages}
        elif isinstance(prompt, str) or _is_token_list(prompt):
            body = {"prompt": prompt}
        else:
            raise RowError("invalid_input", f"expected text, not {_describe(prompt)}.")
        body.update(fields, model=self.spec.options.model_name)
        listener = None
        if self.formatter and self.formatter.stream:
            body.update(STREAM_FIELDS)
            listener = functools.partial(self.formatter.apply, example)
        return Call(ROUTES[self.api], encode(body), listener, **transport)

    @property
    def _sorts(self) -> bool:
        return self.prefix_batching_config is None or self.prefix_batching_config.strategy != "off"

    def _split(self, inference_args: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
        params = dict(inference_args or {})
        transport = {ours: params.pop(name) for name, ours in _TRANSPORT_ARGUMENTS.items() if name in params}
        if params.pop("stream", False):
            raise ConfigurationError("To stream, give the handler an output_formatter with stream=True.")
        return flatten_params(params, self.api), transport

    def _inference(self, example: Any, reply: Reply) -> Any:
        response = Response(reply.body) if reply.body else None
        if reply.error:
            return Failure(reply.error, response)
        assert response
        if self.formatter is None:
            try:
                return self._reply_type.model_validate(reply.body)
            except pydantic.ValidationError:  # As lenient as the OpenAI client, which is the slower way.
                return self._reply_type.construct(**response.raw)
        try:
            return reply.value if self.formatter.stream else self.formatter.apply(example, response)
        except RowError as error:
            return Failure(error, response)


class CompletionsModelHandler(EngineHandler, VLLMCompletionsModelHandler):
    """Completes text. Examples are strings or `Request`s.

    A result's `inference` is the OpenAI client's `Completion`, what the formatter returned, or a
    `Failure`.

    Args:
        model_name: A Hugging Face id, a local or `gs://` folder, or `models:/name`.
        vllm_server_kwargs: More flags for `vllm serve`. None stands for a flag without a value.
        prefix_batching_config: What `PrefixAwareRunInference` batches by.
        output_formatter: A function of the example and the response that makes the `inference`.
        **kwargs: The stock handler's batch-size arguments, and the model and engine options.
    """

    api = "completions"
    _reply_type = Completion

    def __init__(
        self,
        model_name: str,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        prefix_batching_config: PrefixBatchingConfig | None = None,
        output_formatter: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs["vllm_server_kwargs"] = vllm_server_kwargs or None
        stock = self._configure(model_name, prefix_batching_config, output_formatter, kwargs)
        VLLMCompletionsModelHandler.__init__(self, model_name, **stock)
        self._initial_attributes = self._stock_attributes()


class ChatModelHandler(EngineHandler, VLLMChatModelHandler):
    """Answers conversations: lists of `OpenAIChatMessage`s or dicts, or `Request`s that hold one.

    A result's `inference` is the OpenAI client's `ChatCompletion`, what the formatter returned, or
    a `Failure`. `chat_template_path` is a local or `gs://` file. The other arguments are those of
    `CompletionsModelHandler`.
    """

    api = "chat"
    _reply_type = ChatCompletion

    def __init__(
        self,
        model_name: str,
        chat_template_path: str | None = None,
        vllm_server_kwargs: Mapping[str, Any] | None = None,
        *,
        prefix_batching_config: PrefixBatchingConfig | None = None,
        output_formatter: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs["vllm_server_kwargs"] = vllm_server_kwargs or None
        stock = self._configure(model_name, prefix_batching_config, output_formatter, kwargs)
        VLLMChatModelHandler.__init__(self, model_name, chat_template_path, **stock)
        self._initial_attributes = self._stock_attributes()


def _is_token_list(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(token, int) for token in prompt)


def _describe(value: Any) -> str:
    return "None" if value is None else f"this {type(value).__name__}"
