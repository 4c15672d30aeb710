"""`PrefixAwareRunInference`: preprocess, order, infer, split off failures, postprocess."""

import copy
import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import apache_beam as beam
from apache_beam.ml.inference.base import ModelHandler, PredictionResult, RunInference, RunInferenceDLQ

from beam_llm.batching.batches import Batch, timestamp_at
from beam_llm.batching.config import PrefixBatchingConfig, as_config
from beam_llm.batching.transform import BatchByPrefix
from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.handlers.failure import Failure
from beam_llm.handlers.vllm import EngineHandler
from beam_llm.inference.send import close_with_pipeline


class PrefixAwareRunInference(RunInference):
    """`RunInference`, with elements ordered by prefix after they are preprocessed.

    It takes the same arguments, and any handler. Results keep their elements' timestamps and
    windows. With our handlers and `with_exception_handling`, each failed request is a dead letter
    by itself, shaped as a batch of one, and so is each element of a batch on which a subclass
    raises. A failure of the engine or the configuration still fails the pipeline.

    Args:
        prefix_batching_config: For a handler that has none of its own.
    """

    def __init__(
        self,
        model_handler: ModelHandler,
        *args: Any,
        prefix_batching_config: PrefixBatchingConfig | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_handler, *args, **kwargs)
        self._handler = model_handler
        self._config = None if prefix_batching_config is None else as_config(prefix_batching_config)
        # By name, for the plain RunInference inside, whatever arguments this Beam has.
        names = list(inspect.signature(RunInference.__init__).parameters)[2:]
        self._arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        self._monitor = self._arguments.pop("monitoring_transform", None)
        self._dead_letters: dict[str, Any] | None = None

    def with_monitoring_transform(self, monitoring_transform: beam.PTransform) -> Self:
        self._monitor = monitoring_transform
        return super().with_monitoring_transform(monitoring_transform)

    def with_exception_handling(self, **settings: Any) -> Self:
        self._dead_letters = settings
        return super().with_exception_handling(**settings)

    def expand(self, elements: beam.PCollection) -> Any:
        handler, dead_letters = self._handler, self._dead_letters
        if handler.should_skip_batching():
            raise ConfigurationError(
                "PrefixAwareRunInference makes the batches, so drop .with_no_batching() from its handler."
            )
        leaves = _leaves(handler)
        ours = [leaf for leaf in leaves if isinstance(leaf, EngineHandler)]
        for leaf in ours:
            leaf.is_ordered = True

        arguments = dict(self._arguments)
        fails_by_batch = dead_letters is not None and len(ours) < len(leaves)
        if not fails_by_batch and (timeout := (dead_letters or {}).get("timeout")):
            # Beam's own would count the engine's start, and fail whole batches.
            arguments["inference_args"] = {"timeout": timeout, **(arguments.get("inference_args") or {})}
        caught = () if dead_letters is None else dead_letters.get("exc_class", Exception)
        caught = caught if isinstance(caught, tuple) else (caught,)
        timed = _Timed(handler, in_order=len(leaves) == 1, caught=() if fails_by_batch else caught)
        infer = RunInference(timed, **arguments)

        elements, bad_inputs = self._apply(elements, handler.get_preprocess_fns(), "Preprocess")
        batches, failed = elements | BatchByPrefix(self._settings(ours)), None
        if fails_by_batch:
            results, letters = batches | "Infer" >> infer.with_exception_handling(**dead_letters or {})
            failed = letters.failed_inferences
        else:
            results = batches | "Infer" >> infer
        for leaf in ours:  # Only now, since `inference_args` may have changed which engine it needs.
            close_with_pipeline(elements.pipeline, leaf.spec)
        results = results | "RestoreTimestamps" >> beam.MapTuple(_at_timestamp)
        if ours and dead_letters is not None:
            split = beam.Map(_raise_failure).with_exception_handling(
                exc_class=(*caught, _BatchError), threshold=dead_letters.get("threshold", 1)
            )
            results, refused = results | "SplitFailures" >> split
            refused = refused | "AsDeadLetters" >> beam.MapTuple(_dead_letter)
            failed = refused if failed is None else (failed, refused) | beam.Flatten()
        if self._monitor is not None:
            _ = results | "Monitor" >> self._monitor
        results, bad_outputs = self._apply(results, handler.get_postprocess_fns(), "Postprocess")
        return (
            results if dead_letters is None else (results, RunInferenceDLQ(failed, bad_inputs, bad_outputs))
        )

    def _apply(
        self, elements: beam.PCollection, functions: Iterable[Callable[[Any], Any]], stem: str
    ) -> tuple[beam.PCollection, list[beam.PCollection]]:
        """The elements after each function in turn, and the dead letters of each."""
        failed = []
        for number, function in enumerate(functions):
            if self._dead_letters is None:
                elements = elements | f"{stem}-{number}" >> beam.Map(function)
            else:
                step = beam.Map(function).with_exception_handling(**self._dead_letters)
                elements, bad = elements | f"{stem}-{number}" >> step
                failed.append(bad)
        return elements, failed

    def _settings(self, ours: Sequence[EngineHandler]) -> PrefixBatchingConfig:
        own = ours[0].prefix_batching_config if ours else None
        if own and self._config:
            raise ConfigurationError("The handler has a prefix_batching_config already. Give it once.")
        config = own or self._config or PrefixBatchingConfig()
        given = dict(self._handler.batch_elements_kwargs())
        if "element_size_fn" in given and "max_batch_size" in given:  # Beam then counts it in weight.
            given.setdefault("max_batch_weight", given["max_batch_size"])
        given["batch_size"] = given.get("max_batch_size")
        names = ("batch_size", "max_batch_duration_secs", "max_batch_weight", "element_size_fn")
        return dataclasses.replace(config, **{name: given[name] for name in names if given.get(name)})


@dataclasses.dataclass(frozen=True)
class _FailedElement:
    """Stands for the result of an element on whose batch the handler raised."""

    element: Any
    why: tuple[type, str, list[str]]
    """As in Beam's dead letters. The exception itself might not survive pickling."""


class _BatchError(Exception):
    """Sends a `_FailedElement` to the dead letters."""


class _Timed:
    """A handler as the inner `RunInference` sees it: fed with batches, and giving (timestamp, result).

    Beam's own exception handling cannot leave out a class, and a dead engine must fail the pipeline.
    So the exceptions in `caught` are caught here.
    """

    def __init__(
        self, handler: ModelHandler, in_order: bool, caught: tuple[type[BaseException], ...]
    ) -> None:
        self._caught = caught
        self._handler = handler
        self._in_order = in_order

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_handler":
            raise AttributeError(name)
        return getattr(self._handler, name)

    def get_preprocess_fns(self) -> list[Callable[[Any], Any]]:
        return []

    def get_postprocess_fns(self) -> list[Callable[[Any], Any]]:
        return []

    def should_skip_batching(self) -> bool:
        return True

    def run_inference(
        self, batch: Batch, model: Any, inference_args: Any = None
    ) -> Iterable[tuple[int, Any]]:
        elements = list(zip(batch.timestamps, batch, strict=True))  # The handler may change its batch.
        try:
            results = list(self._handler.run_inference(batch, model, inference_args))
        except (ConfigurationError, EngineError):
            raise
        except self._caught as error:
            why = (type(error), repr(error), traceback.format_exception(error))
            return [(micros, _FailedElement(element, why)) for micros, element in elements]
        if self._in_order and len(results) == len(elements):
            return list(zip(batch.timestamps, results, strict=True))
        return [(min(batch.timestamps), result) for result in results]


def _leaves(handler: ModelHandler) -> list[ModelHandler]:
    """The handlers inside Beam's keyed, preprocessing and postprocessing wrappers."""
    if not any(
        kind.__module__ == ModelHandler.__module__ for kind in set(type(handler).__mro__) - {ModelHandler}
    ):
        return [handler]
    attributes = vars(handler).values()
    held = [each for value in attributes for each in (value.values() if isinstance(value, dict) else [value])]
    return [leaf for each in held if isinstance(each, ModelHandler) for leaf in _leaves(each)] or [handler]


def _at_timestamp(micros: int, result: Any) -> Any:
    return beam.window.TimestampedValue(result, timestamp_at(micros))


def _raise_failure(result: Any) -> Any:
    """A subclass's results may be of any type, and then pass as they are."""
    if isinstance(result, _FailedElement):
        raise _BatchError
    is_keyed = type(result) is tuple and len(result) == 2
    prediction = result[1] if is_keyed else result
    if isinstance(prediction, PredictionResult) and isinstance(prediction.inference, Failure):
        raise copy.copy(prediction.inference.error)
    return result


def _dead_letter(result: Any, why: Any) -> tuple[list[Any], Any]:
    if isinstance(result, _FailedElement):
        return [result.element], result.why
    return [result.example if isinstance(result, PredictionResult) else (result[0], result[1].example)], why
