"""A digest of what a function does, which tells whether stored answers are still valid.

A pickle will not do: it holds paths, line numbers, random class ids and sets in hash order.
"""

import ast
import contextlib
import copyreg
import enum
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from beam_llm.user_code.modules import ModuleSource, is_user_file, is_user_module, nested_code, plain_name

_SIGNIFICANT_ATTRIBUTES = ("__annotations__", "__pydantic_fields__", "_member_map_")
# Digests are in checkpoints' fingerprints, so a module that has moved is hashed by its old name.
_STORED_NAMES = {"beam_llm.tasks.formatters": "beam_llm.handlers.formatters"}


def digest(function: Callable[..., Any], sources: Mapping[str, ModuleSource]) -> str:
    """Covers the code and values that `function` reaches, and the modules that it imports as it runs."""
    imported = {name: ast.dump(ast.parse(sources[name].text)) for name in sorted(sources)}
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return _Walk(package).digest((function, imported))


class _Walk:
    """Looks inside the user's code and that of `package`. Other libraries count by name."""

    def __init__(self, package: str) -> None:
        self._package = package
        # Each value is kept, so that its id is not used again.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, bytes, str):
            return _hash(plain_name(repr(value)))
        if isinstance(value, enum.Enum):
            return self.digest((type(value), value.name, value.value))
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            parts = [self.digest(part) for part in self._parts(value)]
            self._seen[id(value)] = (value, _hash(" ".join([type(value).__name__, *parts])))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple):
            yield from value
        elif type(value) is dict:
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
        elif isinstance(value, FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, type):
            yield from self._class_parts(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            yield value.__wrapped__
        else:
            yield from _state(value)

    def _is_own(self, module: str | None) -> bool:
        name = module or ""
        return name.partition(".")[0] == self._package or is_user_module(sys.modules.get(name))

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        code, used = function.__code__, []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                used.append(cell.cell_contents)
        if not (is_user_file(code.co_filename) or self._is_own(function.__globals__.get("__name__"))):
            # A library's decorator holds the user's function in its closure.
            module = function.__globals__.get("__name__", "")
            yield from (_STORED_NAMES.get(module, module or None), code.co_qualname, used)
            return
        names = sorted({name for block in nested_code(code) for name in block.co_names})
        used += [function.__globals__[name] for name in names if name in function.__globals__]
        modules = set()
        for value in used:  # Grows, to follow `package.module.NAME`.
            if isinstance(value, ModuleType) and value not in modules and self._is_own(value.__name__):
                modules.add(value)
                used.extend(vars(value)[name] for name in names if name in vars(value))
        yield from (code, function.__defaults__, function.__kwdefaults__, used)

    def _class_parts(self, cls: type) -> Iterator[Any]:
        if not self._is_own(cls.__module__):
            yield from (cls.__module__, cls.__qualname__)
            return
        yield from (cls.__name__, cls.__bases__)
        for name, value in sorted(vars(cls).items()):
            is_internal = name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))
            if not is_internal or name in _SIGNIFICANT_ATTRIBUTES or isinstance(value, FunctionType):
                yield name, value


def _state(value: Any) -> Iterator[Any]:
    """What pickle would keep of an object. One that will not pickle counts by its type."""
    yield type(value)
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        yield list(part) if isinstance(part, Iterator) else part


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
