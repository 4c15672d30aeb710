"""Imports a user's modules from their source text, apart from every other module of the same name."""

import builtins
import dis
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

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
    # Lazy modules import something on any attribute access, hence the detour.
    names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    if path := names.get("__file__"):
        return path.endswith(".py") and is_user_file(path)
    spec = names.get("__spec__")
    folders = list(getattr(spec, "submodule_search_locations", None) or ())
    return names.get("__name__") == "__main__" or (bool(folders) and all(map(is_user_file, folders)))


def plain_name(text: str) -> str:
    """`text` without the prefix that `UserModules` gives to module names."""
    return _PRIVATE_PREFIX.sub("", text)


class UserModules:
    """The modules that `find` knows, imported under a private package.

    Their code runs with its own `__import__`, so `import helper` finds their `helper` at any time,
    even inside a function, and neither `sys.path` nor another file's `helper` is touched.
    """

    def __init__(self, find: FindSource) -> None:
        self.find = find
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._root = f"_beam_llm_user_{uuid.uuid4().hex}"
        spec = ModuleSpec(self._root, None, loader_state=self, is_package=True)
        sys.modules[self._root] = importlib.util.module_from_spec(spec)
        if _Importer not in sys.meta_path:
            sys.meta_path.insert(0, _Importer)

    def load(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self._root}.{name}")

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        if level:
            name = absolute_name(name, level, globals.get("__package__"))
        top = name.partition(".")[0]
        if top and self.find(top) is None:
            return builtins.__import__(name, globals, locals, fromlist)
        module = builtins.__import__(f"{self._root}.{name}".rstrip("."), fromlist=fromlist)
        return module if fromlist else self.load(top)


class _Importer:
    """Python's finder and loader for the modules of every `UserModules`."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, _, inner = name.partition(".")
        if not inner or not _PRIVATE_PREFIX.fullmatch(root):
            return None
        modules = sys.modules[root].__spec__.loader_state  # type: ignore[union-attr]
        if (source := modules.find(inner)) is None:
            return None
        loader: Any = cls
        return ModuleSpec(name, loader, loader_state=(modules, source), is_package=source.is_package)

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Asks for an ordinary module."""

    @staticmethod
    def exec_module(module: Any) -> None:
        modules, source = module.__spec__.loader_state
        vars(module).update(__file__=source.path, __builtins__=modules.builtins)
        exec(source.compile(), vars(module))


def absolute_name(name: str, level: int, package: str | None) -> str:
    """What an import with `level` leading dots names. One dot in a lone file means its neighbours."""
    if not level:
        return name
    parents = [part for part in plain_name(package or "").split(".") if part]
    if level - 1 > len(parents):
        raise ImportError("attempted relative import beyond top-level package")
    return ".".join(filter(None, [*parents[: len(parents) - level + 1], name]))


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
    found = (find_in_folder(os.path.dirname(place), [_stem(place), *rest]) for place in places)
    return next(filter(None, found), None)


def _stem(path: str) -> str:
    return os.path.basename(path).removesuffix(".py")


def find_in_folder(folder: str, parts: Sequence[str]) -> ModuleSource | None:
    """The source of the module whose dotted name is `parts`, in a local or `gs://` folder."""
    stem = "/".join([folder, *parts])
    for path, is_package in ((f"{stem}/__init__.py", True), (f"{stem}.py", False)):
        if (text := read_file(path)) is not None:
            return ModuleSource(path, text, is_package)
    if "://" in folder:
        from apache_beam.io.filesystems import FileSystems

        is_folder = bool(FileSystems.match([f"{stem}/*.py"], [1])[0].metadata_list)
    else:
        is_folder = os.path.isdir(stem)
    return ModuleSource(stem, b"", is_package=True) if is_folder else None


def read_file(path: str) -> bytes | None:
    """A local or `gs://` file's content, or None if there is no such file."""
    if "://" not in path:
        return Path(path).read_bytes() if os.path.isfile(path) else None
    from apache_beam.io.filesystems import FileSystems

    if not FileSystems.exists(path):
        return None
    with FileSystems.open(path) as file:
        return file.read()
