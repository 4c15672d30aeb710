"""Pickles the user's code by value, and gathers the source of what that code imports when it runs."""

import contextlib
import functools
import io
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, cast

import cloudpickle
from pydantic_core import SchemaSerializer, SchemaValidator

from beam_llm.user_code.modules import (
    FindSource,
    ModuleSource,
    UserModules,
    find_on_path,
    imported_names,
    is_user_module,
    plain_name,
)

_MODULES = object()
"""A placeholder in the pickle. The worker replaces it with a `UserModules` made from the sources."""
_CACHED_FUNCTION: type = type(functools.cache(len))
_IMPORT_ATTRIBUTES = ("__builtins__", "__loader__", "__path__", "__spec__")
_REGISTRY_LOCK = threading.RLock()


def pack(function: Callable[..., Any]) -> tuple[bytes, dict[str, ModuleSource]]:
    """A pickle of `function`, and the sources that must go with it.

    By value comes first, since it keeps what the launcher has computed or read from files. If
    something will not pickle, such as a lock, the worker runs the function's module again.
    """
    try:
        with _user_modules_by_value():
            return _Pickler().pack(function)
    except Exception:
        module = sys.modules.get(getattr(function, "__module__", ""))
        name = getattr(function, "__qualname__", "")
        if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not function:
            raise
        pickler, module_name = _Pickler(), plain_name(module.__name__)
        pickler.gather([module_name], _finder(vars(module)))
        if module_name not in pickler.sources:
            raise
        return pickler.pack(_ByName(module_name, name))


@contextlib.contextmanager
def _user_modules_by_value() -> Iterator[None]:
    with _REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [
            module
            for name, module in sys.modules.copy().items()
            if is_user_module(module) and module.__name__ == name and name not in registered
        ]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)


def _finder(namespace: dict[str, Any]) -> FindSource:
    """How code with these globals finds the user's modules."""
    names = namespace.get("__builtins__")
    owner = getattr(names.get("__import__"), "__self__", None) if isinstance(names, dict) else None
    return owner.find if isinstance(owner, UserModules) else find_on_path


class _Pickler(cloudpickle.Pickler):
    """Adds what cloudpickle lacks: imports inside functions, caches, cyclic modules and pydantic models."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self.sources: dict[str, ModuleSource] = {}
        super().__init__(self._file)

    def pack(self, value: Any) -> tuple[bytes, dict[str, ModuleSource]]:
        self.dump(value)
        return self._file.getvalue(), self.sources

    def gather(self, names: Iterable[str], find: FindSource) -> None:
        """Keeps the sources of the user's modules among `names`, and of all that they import."""
        for name in names:
            if not name or name in self.sources or (source := find(name)) is None:
                continue
            self.sources[name] = source
            parent = name.rpartition(".")[0]
            package = name if source.is_package else parent
            self.gather([parent, *imported_names(source.compile(), package)], find)

    def persistent_id(self, value: Any) -> str | None:
        return "modules" if value is _MODULES else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED_FUNCTION) and is_user_module(sys.modules.get(value.__module__)):
            cached: Any = value
            return _cache, (cached.__wrapped__, cached.cache_parameters())
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, SchemaValidator | SchemaSerializer):
            # Copies the schema: a part shared with another model may still be incomplete during unpickling.
            return _copy_containers(value.__reduce__())
        if isinstance(value, ModuleType) and is_user_module(value):
            # The content is pickled as state, which lets modules refer to each other.
            content = {key: item for key, item in vars(value).items() if key not in _IMPORT_ATTRIBUTES}
            return ModuleType, (value.__name__,), content

        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        if isinstance(value, FunctionType):
            package = value.__globals__.get("__package__")
            self.gather(imported_names(value.__code__, package), _finder(value.__globals__))
            make, arguments, state, _, _, set_state = reduced
            restore = functools.partial(_set_function_state, set_state)
            return _make_function, (_MODULES, make, arguments), state, None, None, restore
        if getattr(value, "__pydantic_complete__", False):
            # A model defined in a function holds all of that function's variables, which may not pickle.
            reduced[2][0]["__pydantic_parent_namespace__"] = None
        return reduced


def _copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return type(value)(map(_copy_containers, value)) if type(value) in (list, tuple) else value


class _ByName:
    """Unpickles as an attribute of one of the user's modules."""

    def __init__(self, module: str, name: str) -> None:
        self._arguments = (_MODULES, module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, self._arguments


def _look_up(modules: UserModules, module: str, name: str) -> Any:
    return getattr(modules.load(module), name)


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _make_function(modules: UserModules, make: Callable[..., FunctionType], arguments: Any) -> FunctionType:
    """A function whose imports go through `modules`. Python binds a function's builtins on creation."""
    draft = make(*arguments)
    draft.__globals__["__builtins__"] = modules.builtins
    return FunctionType(draft.__code__, draft.__globals__, draft.__name__, None, draft.__closure__)


def _set_function_state(set_state: Callable[..., None], function: FunctionType, state: Any) -> None:
    set_state(function, state)
    # cloudpickle has just put the ordinary builtins back, which inner functions would inherit.
    function.__globals__["__builtins__"] = cast(Any, function).__builtins__
