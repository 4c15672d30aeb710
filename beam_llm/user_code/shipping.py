"""A function that any pickler can carry to a process that lacks the user's files."""

import io
import pickle
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.user_code.digest import digest
from beam_llm.user_code.modules import ModuleSource, UserModules, plain_name

_INSTANCES: dict[str, "Portable"] = {}
_LOCK = threading.RLock()


@dataclass(frozen=True)
class SerializedFunction:
    """A pickled function, and what a worker needs to load it."""

    name: str
    pickled: bytes
    sources: dict[str, ModuleSource]
    """The user's modules that it may import when it runs."""
    token: str


class Portable:
    """Calls a function, and pickles as plain bytes. Made by `portable`."""

    def __init__(self, serialized: SerializedFunction, function: Callable[..., Any] | None = None) -> None:
        self._serialized = serialized
        self._function = function
        _INSTANCES[serialized.token] = self

    @property
    def function(self) -> Callable[..., Any]:
        """The function itself, unpickled on first use."""
        if self._function is None:
            with _LOCK:
                self._function = self._function or _deserialize(self._serialized)
        return self._function

    def identity(self) -> str:
        """A digest of the code and of the values that it uses, the same in every process."""
        return digest(self.function, self._serialized.sources)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._serialized,)

    def __repr__(self) -> str:
        return f"portable({self._serialized.name})"


def portable(function: Callable[..., Any]) -> Portable:
    """`function`, pickled now with all of the user's code and values that it needs.

    Installed libraries are pickled by name, so the workers must have them.
    """
    if isinstance(function, Portable):
        return function
    from beam_llm.user_code.packing import pack

    name = plain_name(getattr(function, "__qualname__", type(function).__name__))
    try:
        pickled, sources = pack(function)
    except Exception as error:
        raise ConfigurationError(
            f"{name} cannot be sent to the workers: {plain_name(str(error))}. "
            "Make locks, clients and open files inside the function, or move it to a module of its own."
        ) from error
    return Portable(SerializedFunction(name, pickled, sources, uuid.uuid4().hex), function)


def _restore(serialized: SerializedFunction) -> Portable:
    """One copy for each process: unpickling a class again would overwrite the one that is in use."""
    with _LOCK:
        return _INSTANCES.get(serialized.token) or Portable(serialized)


def _deserialize(serialized: SerializedFunction) -> Callable[..., Any]:
    modules = UserModules(serialized.sources.get)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> UserModules:
            return modules

    try:
        return Unpickler(io.BytesIO(serialized.pickled)).load()
    except Exception as error:
        reason = plain_name(f"{type(error).__name__}: {error}")
        raise ConfigurationError(
            f"{serialized.name} cannot be loaded on this worker: {reason}. "
            "Workers need the launcher's version of Python and the libraries and data files that it uses."
        ) from error
