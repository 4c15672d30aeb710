"""What the command prints. Rows, file names and servers' messages must not drive the terminal."""

import contextlib
import functools
import logging
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast

from rich.console import Console
from rich.text import Text

# All control codes but tab and line feed, and the marks that reverse the order of a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WARNINGS_REMEMBERED = 4096
_warning_lock = threading.RLock()


def printable(text: str) -> str:
    """`text` with each control code written as Python would, such as `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class _EscapingStream:
    def __init__(self, stream: TextIO) -> None:
        self.unescaped = stream

    def write(self, text: str) -> int:
        self.unescaped.write(printable(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        """So that libraries send no colours."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)


@contextlib.contextmanager
def escaped_output() -> Iterator[None]:
    """Escapes whatever is printed, also by a formatter or a library. Only a `ProgressConsole` may draw."""
    out, errors = (cast(TextIO, _EscapingStream(stream)) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        yield


class ProgressConsole(Console):
    """Draws on standard error. The text that it is given is never markup or control codes."""

    def __init__(self) -> None:
        stream = sys.stderr
        while isinstance(stream, _EscapingStream):
            stream = stream.unescaped
        super().__init__(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(printable(text), **settings)

    @contextlib.contextmanager
    def spinner(self, text: str) -> Iterator[Any]:
        # While it draws, rich puts streams of its own in place of ours, which obey colour codes.
        with self.status(Text(printable(text))) as status, escaped_output():
            yield status


def warn(message: str) -> None:
    """Prints each warning once, though a job may both log and publish it."""
    with _warning_lock:
        _print_warning(message)


@functools.lru_cache(_WARNINGS_REMEMBERED)
def _print_warning(message: str) -> None:
    sys.stderr.write(f"warning: {printable(message)}\n")


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A closed pipe must not fail the job.
            warn(record.getMessage())


class _StatusHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_status() -> Iterator[None]:
    """Prints what this package waits for, such as a download or the engine's start."""
    logger, handler = logging.getLogger("beam_llm"), _StatusHandler()
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Prints the warnings that this package logs, and none of other libraries'."""
    _print_warning.cache_clear()
    logger, handler = logging.getLogger("beam_llm"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
