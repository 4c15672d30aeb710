"""Imports a user's modules from their source text, isolated from other modules of the same name."""

import builtins
import dis
import importlib.abc
import importlib.util
import os
import re
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from beam_llm.core import storage

_PRIVATE_PREFIX = re.compile(r"_beam_llm_user_[0-9a-f]{32}\.?")
_THIS_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_PATHS = (sysconfig.get_path("stdlib") + os.sep, _THIS_PACKAGE, "<frozen")


@dataclass(frozen=True)
class ModuleSource:
    """A module's text. A folder with no `__init__.py` is a package whose text is empty."""

    path: str
    text: bytes
    is_package: bool = False

    def compile(self) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


FindSource = Callable[[str], ModuleSource | None]


def is_user_file(path: str) -> bool:
    """Whether a file is outside Python, its installed libraries and this package, so workers may lack it."""
    return not (path.startswith(_LIBRARY_PATHS) or "site-packages" in path or "dist-packages" in path)


def is_user_module(module: object) -> bool:
    # Bypasses the module's own attribute lookup, which would make a lazy module import itself.
    names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    if path := names.get("__file__"):
        return path.endswith(".py") and is_user_file(path)
    spec = names.get("__spec__")
    folders = list(getattr(spec, "submodule_search_locations", None) or ())
    return names.get("__name__") == "__main__" or (bool(folders) and all(map(is_user_file, folders)))


def plain_name(text: str) -> str:
    """`text` without the prefix that `UserModules` gives to module names."""
    return _PRIVATE_PREFIX.sub("", text)


class UserModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports the modules that `find` knows, under a private package.

    Their code runs with its own `__import__`, so `import helper` finds their `helper` at any time,
    even inside a function, and neither `sys.path` nor another file's `helper` is touched.
    """

    def __init__(self, find: FindSource) -> None:
        self.find = find
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._root = f"_beam_llm_user_{uuid.uuid4().hex}"
        package = ModuleSpec(self._root, None, is_package=True)
        sys.modules[self._root] = importlib.util.module_from_spec(package)
        sys.meta_path.append(self)

    def load(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self._root}.{name}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, inner = name.partition(".")
        source = self.find(inner) if root == self._root and inner else None
        return ModuleSpec(name, self, loader_state=source, is_package=source.is_package) if source else None

    def exec_module(self, module: Any) -> None:
        source = module.__spec__.loader_state
        vars(module).update(__file__=source.path, __builtins__=self.builtins)
        exec(source.compile(), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        name = absolute_name(name, level, globals.get("__package__")) if level else name
        top = name.partition(".")[0]
        if top and self.find(top) is None:
            return builtins.__import__(name, globals, locals, fromlist)
        module = builtins.__import__(f"{self._root}.{name}".rstrip("."), fromlist=fromlist)
        return module if fromlist else self.load(top)


def absolute_name(name: str, level: int, package: str | None) -> str:
    """Resolves an import with `level` leading dots. In a file outside a package, one dot is its folder."""
    parent = f"folder.{plain_name(package or '')}".rstrip(".")
    return importlib.util.resolve_name("." * level + name, parent).partition(".")[2] if level else name


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """Every name that may be a module that `code` imports. `from a import b` gives `a` and `a.b`."""
    for block in nested_code(code):
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            try:
                name = absolute_name(step.argval, level.argval, package)
            except ImportError:
                continue
            yield name
            yield from (f"{name}.{member}".lstrip(".") for member in members.argval or ())


def find_on_path(name: str) -> ModuleSource | None:
    """The source of a user's module that `import` would find. Runs none of its code."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None or (spec.origin and not spec.has_location):
        return None
    places = list(spec.submodule_search_locations or ()) or [spec.origin or ""]
    if not all(map(is_user_file, places)):
        return None
    # The module's own name may differ from its folder's or file's under an editable install.
    parts = (os.path.split(place.removesuffix(".py")) for place in places)
    found = (find_in_folder(folder, [stem, *rest]) for folder, stem in parts)
    return next(filter(None, found), None)


def find_in_folder(folder: str, parts: Sequence[str]) -> ModuleSource | None:
    """The source of the module whose dotted name is `parts`, in a local or `gs://` folder."""
    stem = "/".join([folder, *parts])
    for path, is_package in ((f"{stem}/__init__.py", True), (f"{stem}.py", False)):
        if storage.stat(path):
            return ModuleSource(path, storage.read(path), is_package)
    if storage.is_local(stem):
        is_folder = os.path.isdir(stem)
    else:
        is_folder = any(file.path.endswith(".py") for file in storage.starting_with(f"{stem}/"))
    return ModuleSource(stem, b"", is_package=True) if is_folder else None
