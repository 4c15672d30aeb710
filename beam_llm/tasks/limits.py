"""The time and memory that a template may take for one row."""

import re
import time
from collections.abc import Mapping, MappingView, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

MAX_PROMPT_CHARS = 10_000_000
MAX_BYTES = 100_000_000
"""For all values that a template builds. A character counts as one byte, and a list's item as eight."""
MAX_CPU_SECS = 2.0

_MAX_INTEGER_BITS = 100_000
_ITEM_BYTES = 8
_CLOCK_INTERVAL_SECS = 0.01
_FORMAT_SPEC = re.compile(r"%(?:\([^)]*\))?([-+ #\d.*]+)|\{[^{}:]*:([^}]*)")


class LimitError(Exception):
    """A template went over a limit."""


class Budget:
    """What is left to one rendering."""

    def __init__(self) -> None:
        self._bytes_left = MAX_BYTES
        self._next_look = time.monotonic() + _CLOCK_INTERVAL_SECS
        self._cpu_deadline: float | None = None

    def check_time(self) -> None:
        """Counts CPU time, so that a busy machine fails no row. That clock is slow, so it is seldom read."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look, used = now + _CLOCK_INTERVAL_SECS, time.thread_time()
        self._cpu_deadline = self._cpu_deadline or used + MAX_CPU_SECS
        if used > self._cpu_deadline:
            raise LimitError(f"it takes more than {MAX_CPU_SECS:g} seconds. Use fewer or shorter loops.")

    def check_room(self, size: int) -> None:
        self.check_time()
        if size > self._bytes_left:
            raise LimitError(f"it builds more than {MAX_BYTES // 10**6} MB of values. Repeat or pad less.")

    def charge(self, value: Any) -> Any:
        """Counts a value that was just built, and returns it."""
        self.check_room(size := _own_size(value))
        self._bytes_left -= size
        return value

    def check_printable(self, value: Any) -> int:
        """About how long `value` is as text. Refuses bytes at any depth, which would print as `b'...'`."""
        size, pending = 0, [value]
        while pending:
            item = pending.pop()
            if isinstance(item, bytes | bytearray | memoryview):
                raise TypeError(
                    "it prints bytes, which a model cannot read. If they hold text, write "
                    "{{ name.decode() }}. If they hold an image, name the column in image_columns."
                )
            if isinstance(item, BuiltinMethodType | MethodType):
                raise TypeError(f'it prints the method "{item.__name__}" of a value that has no such field')
            if isinstance(item, Mapping):
                pending += (*item.keys(), *item.values())
            elif isinstance(item, list | tuple | set | frozenset | MappingView):
                pending += item  # type: ignore[arg-type]
            elif hasattr(type(item), "__dataclass_fields__"):
                pending += (getattr(item, name) for name in item.__dataclass_fields__)
            self.check_room(size := size + max(_own_size(item), 1))
        return size


def operator_size(operator: str, left: Any, right: Any) -> int:
    """The size of a result that can be far larger than its operands, or else 0."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {"*": left.bit_length() + right.bit_length(), "**": (left.bit_length() - 1) * right}
        if bits.get(operator, 0) > _MAX_INTEGER_BITS:
            raise LimitError(f"it computes a number of more than {_MAX_INTEGER_BITS:,} bits.")
    elif operator == "*":
        count, repeated = (left, right) if hasattr(type(left), "__index__") else (right, left)
        return int(count) * _own_size(repeated) if hasattr(type(count), "__index__") else 0
    elif operator == "%" and isinstance(left, str):
        return call_size("format", left, right if isinstance(right, tuple) else [right])
    return 0


def call_size(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """The same for a filter or a method. `subject` is what it applies to."""
    width = max((each for each in arguments if isinstance(each, int)), default=0)
    longest = max((len(each) for each in arguments if isinstance(each, str)), default=0)
    if name in ("center", "ljust", "rjust", "zfill", "batch", "slice"):
        return width * (_ITEM_BYTES if name in ("batch", "slice") else 1)
    if name == "join":
        separator, items = (len(subject), arguments[0]) if isinstance(subject, str) else (longest, subject)
        return separator * len(items) if isinstance(items, list | str) else 0
    if name == "tojson":
        return max(width, longest) * max(_own_size(subject) // _ITEM_BYTES, 1)
    if not isinstance(subject, str):
        return 0
    if name in ("indent", "expandtabs"):
        return (subject.count("\n" if name == "indent" else "\t") + 1) * max(width, longest)
    if name == "replace" and arguments and isinstance(arguments[0], str):
        return min(subject.count(arguments[0]), width or MAX_BYTES) * longest
    if name in ("format", "format_map"):
        specs = " ".join(map("".join, _FORMAT_SPEC.findall(subject)))
        takes_width = "*" in specs or "{" in specs
        return sum(map(int, re.findall(r"\d+", specs))) + (width if takes_width else 0)
    return 0


def _own_size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return _ITEM_BYTES * len(value) if isinstance(value, list | tuple | dict) else 0
