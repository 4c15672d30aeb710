"""The settings of prefix batching."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Literal

from beam_llm.core.errors import ConfigurationError, did_you_mean

_STRATEGIES = ("auto", "ordered", "keyed", "off")


@dataclass(frozen=True)
class PrefixBatchingConfig:
    """How elements are gathered into batches. The defaults suit bounded input as they are.

    Attributes:
        key_fn: Names an element's prefix. The ordered strategy needs none, and sorts by it first if
            there is one. The keyed strategy by default keys on the start of the prompt.
        prefix_char_len: How many leading characters the default key looks at.
        delimiters: The default key ends at the earliest of these.
        num_shards: Over how many shards a hot key spreads: a number, a mapping from key to number
            in which other keys get 1, or a function of the key. More shards use more workers, and
            each of them computes the prefix once.
        strategy: "ordered" sorts bounded input, "keyed" groups by key and so works on streams, and
            "off" batches in the order of arrival. "auto" picks between the first two.
        batch_size: The most elements in a batch. A batch returns when its slowest request does, so
            with few threads a large one keeps the engine fuller.
        max_batch_bytes: The most bytes in a batch. A larger element gets a batch to itself.
        max_batch_duration_secs: In a stream, the longest that an element waits for others.
        max_batch_weight: The most weight in a batch, by `element_size_fn`.
        element_size_fn: An element's weight. By default 1.
        min_ranges: Into how many pieces, at least, ordered input is cut. By default it follows
            the GPUs, or the local workers, that the pipeline's options promise.
    """

    key_fn: Callable[[Any], Any] | None = None
    prefix_char_len: int = 128
    delimiters: Sequence[str] = ("\n\n",)
    num_shards: int | Mapping[Any, int] | Callable[[Any], int] = 8
    strategy: Literal["auto", "ordered", "keyed", "off"] = "auto"
    _: KW_ONLY
    batch_size: int = 512
    max_batch_bytes: int = 16 * 2**20
    max_batch_duration_secs: float = 1.0
    max_batch_weight: int | None = None
    element_size_fn: Callable[[Any], int] | None = None
    min_ranges: int | None = None

    def __post_init__(self) -> None:
        if self.strategy not in _STRATEGIES:
            hint = did_you_mean(str(self.strategy), _STRATEGIES)
            raise ConfigurationError(f"strategy must be one of {', '.join(_STRATEGIES)}.{hint}")
        if self.key_fn is not None and not callable(self.key_fn):
            raise ConfigurationError("key_fn must be a function of an element.")
        object.__setattr__(self, "delimiters", check_delimiters(self.delimiters))
        for name in ("prefix_char_len", "batch_size", "max_batch_bytes", "max_batch_weight", "min_ranges"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value)
        if not self.max_batch_duration_secs > 0:
            raise ConfigurationError("max_batch_duration_secs must be above 0.")
        if not callable(shards := self.num_shards):
            for count in shards.values() if isinstance(shards, Mapping) else [shards]:
                check_count("num_shards", count)
        self._refuse_unused()

    def shards_of(self, key: Any) -> int:
        if callable(self.num_shards):
            return check_count(f"num_shards({key!r})", self.num_shards(key))
        if not isinstance(self.num_shards, Mapping):
            return self.num_shards
        try:
            return self.num_shards.get(key, 1)
        except TypeError:  # A key such as a list cannot be in a mapping.
            return 1

    def _refuse_unused(self) -> None:
        default_key = {"prefix_char_len", "delimiters"}
        unused, mode = (default_key if self.key_fn else set()), "beside key_fn"
        if self.strategy in ("ordered", "off"):
            unused = default_key | {"num_shards"} | ({"key_fn"} if self.strategy == "off" else set())
            mode = f'with strategy="{self.strategy}"'
        for field in dataclasses.fields(self):
            if field.name in unused and getattr(self, field.name) != field.default:
                raise ConfigurationError(f"{field.name} would do nothing {mode}. Leave it out.")


def as_config(given: Any) -> PrefixBatchingConfig:
    """Ours, also for the class of the same name that Beam's handlers take from release 2.79."""
    if isinstance(given, PrefixBatchingConfig):
        return given
    if not type(given).__module__.startswith("apache_beam.") or not hasattr(given, "prefix_char_len"):
        raise ConfigurationError("prefix_batching_config must be a beam_llm.PrefixBatchingConfig.")
    key = {"key_fn": given.key_fn} if given.key_fn else {"prefix_char_len": given.prefix_char_len}
    return PrefixBatchingConfig(**key, num_shards=given.num_shards or 1)


def check_count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ConfigurationError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)


def check_delimiters(delimiters: Sequence[str]) -> tuple[str, ...]:
    checked = (delimiters,) if isinstance(delimiters, str) else tuple(delimiters)
    if not all(isinstance(delimiter, str) and delimiter for delimiter in checked):
        raise ConfigurationError("delimiters must be texts that are not empty.")
    return checked
