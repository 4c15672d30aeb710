"""Formatters: users' functions that decide what a response becomes."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

import pyarrow as pa

from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.response import Response
from beam_llm.core.stream import Chunk
from beam_llm.schemas import coerce, column_type
from beam_llm.user_code import Portable, describe_error, find_function, load_file, portable

P = ParamSpec("P")
T = TypeVar("T")

_MARK = "_beam_llm_formatter"
"""The attribute in which a decorated function keeps its Arrow type and whether it streams."""


@overload
def output_formatter(function: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def output_formatter(
    *, schema: Any = None, stream: bool = False
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def output_formatter(function: Any = None, /, *, schema: Any = None, stream: bool = False) -> Any:
    """Marks `f(row, response)` as a formatter, whose result is the row's answer. It stays callable.

    Args:
        schema: The result's type, in any form that `output_schema` takes. Without it, the result
            must have the type of the job's `output_schema`, or else be text.
        stream: Pass an iterator of chunks in place of the response. Returning before its end
            cancels the request.
    """
    arrow_type = None if schema is None else column_type(schema)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        _check_signature(function)

        # A new function, so that one function can be declared twice with different schemas.
        @functools.wraps(function)
        def formatter(*args: P.args, **kwargs: P.kwargs) -> T:
            return function(*args, **kwargs)

        setattr(formatter, _MARK, (arrow_type, bool(stream)))
        return formatter

    return decorate if function is None else decorate(function)


@dataclass(frozen=True)
class Formatter:
    """A user's function that turns a response into a row's answer. It pickles without the user's files."""

    function: Portable
    arrow_type: pa.DataType | None
    """The declared type of the result. If None, `apply` does not check the result."""
    stream: bool
    """Whether `apply` takes chunks in place of a response. It then blocks, so give it a thread."""
    identity: str
    """A digest of the formatter's code, constants and schema. It is the same in every process."""

    def apply(self, row: Any, response: Response | Iterable[Chunk], /) -> Any:
        """The answer for `row`.

        Raises `RowError("formatter_failed", ...)` if the user's code raises or gives an ill-typed
        value. What the chunks themselves raise is not the formatter's fault, and passes through.
        """
        function = self.function.function  # If it cannot be unpacked, no row is to blame.
        chunks = _Watched(response) if self.stream and isinstance(response, Iterable) else None
        try:
            # The row's own columns must come out unchanged, whatever the function does to them.
            value = function(_copy(row), chunks or response)
        except (Exception, SystemExit) as error:
            raise RowError("formatter_failed", describe_error(error)) from error
        finally:
            # Even if the function swallowed it: its answer was made from a broken stream.
            if chunks and chunks.failure:
                raise chunks.failure
        if self.arrow_type is None:
            return value
        try:
            return coerce(value, self.arrow_type)
        except ValueError as error:
            raise RowError("formatter_failed", f"the result does not fit the schema: {error}") from None


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return type(value)(map(_copy, value)) if type(value) in (list, tuple) else value


class _Watched(Iterator[Chunk]):
    """Remembers a stream's own failure, to tell it from the formatter's."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = iter(chunks)
        self.failure: Exception | None = None

    def __next__(self) -> Chunk:
        try:
            return next(self._chunks)
        except StopIteration:
            raise
        except Exception as error:
            self.failure = error
            raise


def load_formatter(value: Any) -> Formatter:
    """The formatter for a function, `file.py:name`, `module:name`, or a file with one decorated function."""
    if isinstance(value, Formatter):
        return value
    if isinstance(value, str | os.PathLike):
        reference = os.fspath(value)
        value = _only_formatter(reference) if reference.endswith(".py") else find_function(reference)
    function = value.function if isinstance(value, Portable) else value
    _check_signature(function)
    declared = function.func if isinstance(function, functools.partial) else function
    arrow_type, stream = getattr(function, _MARK, None) or getattr(declared, _MARK, (None, False))
    packed = portable(value)
    identity = hashlib.sha256(f"{packed.identity()} {arrow_type} {stream}".encode()).hexdigest()
    return Formatter(packed, arrow_type, stream, identity)


def _only_formatter(path: str) -> Callable[..., Any]:
    module = load_file(path)
    marked = {
        value: name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and hasattr(value, _MARK)
    }
    # A formatter that the file merely imports counts only if the file defines none.
    found = [function for function in marked if function.__module__ == module.__name__] or list(marked)
    if not found:
        raise ConfigurationError(
            f"{path} has no function decorated with @beam_llm.output_formatter. "
            f"Decorate one, or name one as {path}:name."
        )
    if len(found) > 1:
        names = [marked[function] for function in found]
        raise ConfigurationError(
            f"{path} has several formatters ({', '.join(names)}). Name one, as in {path}:{names[0]}."
        )
    return found[0]


def _check_signature(function: Any) -> None:
    if not callable(function):
        raise ConfigurationError(
            f"output_formatter takes a function of (row, response), not {type(function).__name__}. "
            "A schema goes by keyword: @output_formatter(schema=...)."
        )
    name = getattr(function, "__name__", type(function).__name__)
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(function) for is_kind in lazy):
        raise ConfigurationError(f"the formatter {name} must return its answer. Remove `async` and `yield`.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # Some built-in functions do not tell theirs.
        return
    try:
        signature.bind("row", "response")
    except TypeError:
        hint = " A schema goes by keyword: schema=..." if isinstance(function, type) else ""
        raise ConfigurationError(
            f"the formatter {name} must take (row, response), but takes {signature}.{hint}"
        ) from None
