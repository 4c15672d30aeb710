"""Finds the function that `file.py:name` or `module:name` refers to."""

import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.user_code.modules import (
    FindSource,
    ModuleSource,
    UserModules,
    find_in_folder,
    find_on_path,
    is_user_file,
    plain_name,
)
from beam_llm.user_code.shipping import Portable, portable


def load_function(reference: str) -> Portable:
    """The function at `file.py:name`, local or on `gs://`, or at `module:name`, ready to be pickled."""
    return portable(find_function(reference))


def find_function(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigurationError(f'"{reference}" names no function. Write file.py:name or module:name.')
    found: Any = load_file(place) if place.endswith(".py") else _load_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigurationError(f'{place} has no "{name}".{did_you_mean(part, dir(found))}')
        found = getattr(found, part)
    if not callable(found):
        raise ConfigurationError(f"{reference} is of type {type(found).__name__}. Name a function.")
    return found


def load_file(path: str) -> ModuleType:
    """Runs a Python file as a module that can import the modules beside it."""
    path = path if "://" in path else os.path.abspath(os.path.expanduser(path))
    try:
        with storage.explained(f"read {path}"):
            text = storage.read(path) if storage.stat(path) else None
    except ValueError as error:  # Beam does not know the URL's scheme.
        raise ConfigurationError(f"cannot read {path}: {error}") from error
    if text is None:
        raise ConfigurationError(f"{path} does not exist. Give the path of a Python file.")
    folder, _, file_name = path.rpartition("/")
    name = file_name.removesuffix(".py")
    if not name.isidentifier() or _is_reserved(name):
        name = "user_file"
    return _run(path, UserModules(_finder_for(folder, {name: ModuleSource(path, text)})).load, name)


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigurationError(f'"{name}" is neither a module\'s name nor a file that ends in .py.')
    top = name.partition(".")[0]
    if _is_importable(top):
        return _run(name, importlib.import_module, name)
    # Unlike `python -m`, an installed command does not have the working folder on its path.
    find = _finder_for(os.getcwd(), {})
    if find(top) is None:
        raise ConfigurationError(f'there is no module "{name}". Install it, or write path/to/file.py:name.')
    return _run(name, UserModules(find).load, name)


def _is_reserved(top: str) -> bool:
    return top in sys.stdlib_module_names or top in ("beam_llm", "__main__")


def _finder_for(folder: str, known: dict[str, ModuleSource]) -> FindSource:
    """Finds modules as a script in `folder` would: there first, then among the user's on the path."""

    @functools.cache
    def is_here(top: str) -> bool:
        source = None if _is_reserved(top) else find_in_folder(folder, [top])
        # As in Python, a folder with no `__init__.py` loses to a regular module of the same name.
        return source is not None and (source.path.endswith(".py") or not _is_importable(top))

    @functools.cache
    def find(name: str) -> ModuleSource | None:
        if name in known:
            return known[name]
        parts = name.split(".")
        return find_in_folder(folder, parts) if is_here(parts[0]) else find_on_path(name)

    return find


def _is_importable(top: str) -> bool:
    return top in sys.modules or importlib.util.find_spec(top) is not None


def _run(place: str, load: Callable[[str], ModuleType], name: str) -> ModuleType:
    try:
        return load(name)
    except (Exception, SystemExit) as error:
        raise ConfigurationError(f"importing {place} failed: {describe_error(error)}") from error


def describe_error(error: BaseException) -> str:
    """An exception in one line, with the last of the user's lines that led to it."""
    steps = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [f" ({path}, line {line})" for path, line in steps if is_user_file(path)]
    return plain_name(f"{type(error).__name__}: {error}") + (places[-1] if places else "")
