"""`BatchByPrefix`, which picks a strategy and keeps windows whole around it."""

from typing import Any

import apache_beam as beam

from beam_llm.batching.batches import ToItem
from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.batching.keyed import GroupByPrefixKey, PackInOrder
from beam_llm.batching.keys import default_key_fn, stable_digest, user_key_fn
from beam_llm.batching.ordered import OrderByPrefix
from beam_llm.core.beam_internals import restore_windowing
from beam_llm.core.errors import ConfigurationError


class BatchByPrefix(beam.PTransform):
    """Gathers elements into lists whose neighbours share the longest prefixes.

    Use it before any handler's `.with_no_batching()`. An element is text, a list of messages, a
    `Request`, or a (key, one of those) pair; others are grouped by `config.key_fn` alone. A batch
    is in its elements' window, at the earliest of their timestamps.
    """

    def __init__(self, config: PrefixBatchingConfig | None = None) -> None:
        super().__init__()
        self._config = config or PrefixBatchingConfig()

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        config, strategy = self._config, self._config.strategy
        if strategy == "auto":
            strategy = "ordered" if elements.is_bounded else "keyed"
        if strategy == "ordered" and not elements.is_bounded:
            raise ConfigurationError('The "ordered" strategy needs bounded input. Use "keyed" on a stream.')

        key_fn = user_key_fn(config.key_fn) if config.key_fn else None

        def lead(element: Any) -> bytes:
            return stable_digest(key_fn(element)) if key_fn and strategy == "ordered" else b""

        wrap = ToItem(None if strategy == "off" else lead)
        items = elements | "Wrap" >> beam.ParDo(wrap).with_output_types(Any)
        if elements.is_bounded and not elements.windowing.is_default():
            # Grouping would merge sessions and fire triggers. Items carry their windows past it.
            items = items | "LeaveWindows" >> beam.WindowInto(beam.window.GlobalWindows())
        if strategy == "ordered":
            batches = items | OrderByPrefix(config)
        elif strategy == "keyed":
            batches = items | GroupByPrefixKey(config, key_fn or default_key_fn(config))
        else:
            batches = items | PackInOrder(config, sort=False)
        batches.element_type = Any
        return restore_windowing(batches, elements)
