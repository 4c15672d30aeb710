"""File operations, alike for local paths and URLs.

Local paths do not go through Beam: it takes seconds to import, walks a whole tree to match one pattern,
and takes the brackets in a folder's name for a pattern when it deletes.
"""

import builtins
import fcntl
import glob
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from beam_llm.core.errors import ConfigurationError

if TYPE_CHECKING:
    from beam_llm.core.stores.base import Buckets, Store

WILDCARD = re.compile(r"[*?\[]")
HUB_DATASETS = "hf://datasets/"


class File(NamedTuple):
    path: str
    size: int
    modified: float
    """When it last changed. Locally that is its ctime, since `cp -p` and tar set a file's mtime back."""


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    """A path that means the same in any working folder."""
    path = path.removeprefix("file://")
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def table_path(path: str) -> str:
    """As `absolute`, for an input or output, which must be local or in a bucket."""
    if is_local(found := absolute(path)):
        return found
    if re.match(r"\w+://[^/]*:[^@]*@", path):
        raise ConfigurationError("a table's URL must hold no credentials. Put them in the environment.")
    if not re.match(r"(gs|s3)://[^/]+", path):
        raise ConfigurationError(
            f"{path} is not a local path, gs://bucket/name or s3://bucket/name. "
            f"Input files may also be {HUB_DATASETS}org/name."
        )
    return path


def canonical(path: str) -> str:
    """One name for a file, however it is reached."""
    return os.path.realpath(path) if is_local(path) else path


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Reports the storage's refusal at launch, such as a missing bucket, as a mistake in configuration."""
    try:
        yield
    except Exception as error:
        from beam_llm.core.stores import describe_refusal

        if (cause := describe_refusal(error)) is None:
            raise
        raise ConfigurationError(f"cannot {action}: {cause}. Check the path and your access.") from error


def stat(path: str) -> File | None:
    """The file at exactly this path, if there is one."""
    if not is_local(path):
        return None if path.endswith("/") or path.count("/") < 3 else _store(path).stat(path)
    if not os.path.isfile(path):
        return None
    with suppress(FileNotFoundError):
        found = os.stat(path)
        return File(path, found.st_size, found.st_ctime)
    return None


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else stat(path) is not None


def all_exist(paths: Sequence[str]) -> bool:
    return (
        _buckets(paths[0]).all_exist(paths) if paths and not is_local(paths[0]) else all(map(exists, paths))
    )


def match(pattern: str) -> list[File]:
    """The files that a path, a glob or a folder names, in order.

    A glob or a folder leaves out names that start with `.` or `_`, which hold staging and bookkeeping.
    """
    if file := stat(pattern):
        return [file]
    if is_local(pattern) and os.path.isdir(pattern):
        root, rest = pattern, "**"
    elif wildcard := WILDCARD.search(pattern):
        root = pattern[: wildcard.start()].rpartition("/")[0]
        rest = pattern[len(root) + 1 :]
    else:
        root, rest = pattern.rstrip("/"), "**"
    asked = {part[:1] for part in rest.split("/")}
    hidden = tuple(mark for mark in "._" if mark not in asked)
    return [
        file
        for file in (_glob(root, rest) if is_local(root) else _store(root).glob(root, rest))
        if not any(part.startswith(hidden) for part in file.path[len(root) + 1 :].split("/"))
    ]


def starting_with(prefix: str) -> list[File]:
    """The files in one folder whose paths start with `prefix`, in order."""
    if not is_local(prefix):
        return _store(prefix).list_files(prefix, recursive=False)
    folder, _, name = prefix.rpartition("/")
    return _glob(folder, glob.escape(name) + "*")


def files_under(folder: str, named: str = "") -> list[File]:
    """The files at any depth, hidden ones too, in order. With `named`, those whose name starts with it."""
    if not is_local(folder):
        return _store(folder).list_files(f"{folder}/", named=named)
    return sorted(filter(None, map(stat, _walk(folder, named))))


def has_files(folder: str) -> bool:
    """Stops at the first file."""
    return any(_walk(folder, "")) if is_local(folder) else _store(folder).has_files(f"{folder}/")


def open(path: str, read_ahead: int = 0) -> BinaryIO:
    """A file to read and seek in. Each read of a remote one is a request, for at least `read_ahead` bytes."""
    return builtins.open(path, "rb") if is_local(path) else _store(path).open(path, read_ahead)


def read(path: str) -> bytes:
    return Path(path).read_bytes() if is_local(path) else _store(path).read(path)


@contextmanager
def create(path: str) -> Iterator[BinaryIO]:
    """A new file, with its folders, which is durable once the block has ended."""
    if not is_local(path):
        with _store(path).create(path) as stream:
            yield stream
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with builtins.open(path, "wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def write(path: str, data: bytes, *, private: bool = True) -> None:
    """The file appears whole or not at all.

    A local one, and any folder that is made for it, is for its owner alone unless `private` is false.
    """
    if not is_local(path):
        _store(path).write(path, data)
        return
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    _make_folders(draft.parent, 0o700 if private else 0o777)
    try:
        draft.touch(0o600 if private else 0o666, exist_ok=False)
        draft.write_bytes(data)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def check_writable(probe: str) -> None:
    """Writes a byte and removes it. Locally that is in the nearest folder that exists, so as to make none."""
    if is_local(probe):
        with tempfile.TemporaryFile(buffering=0, dir=next(filter(Path.exists, Path(probe).parents))) as file:
            file.write(b"\n")
    else:
        _buckets(probe).check_writable(probe)


def concatenate(sources: Sequence[str], target: str) -> None:
    """Cloud Storage joins the files itself, and leaves intermediate ones beside `target`."""
    if not is_local(target):
        _buckets(target).concatenate(sources, target)
        return
    with create(target) as joined:
        for source in sources:
            with open(source) as stream:
                shutil.copyfileobj(stream, joined, 1 << 20)


def publish(sources: Mapping[str, str]) -> None:
    """Gives each key the contents of its value, in one step for each file. The sources may not remain."""
    if sources and not is_local(first := next(iter(sources))):
        _buckets(first).copy(sources)
        return
    for target, source in sources.items():
        if os.path.exists(target):
            shutil.copymode(target, source)
        elif not os.path.isdir(folder := os.path.dirname(target)):
            os.makedirs(folder, exist_ok=True)
        os.replace(source, target)


def replace(target: str, source: File, expected: File | None) -> bool:
    """Publishes `source` unless the target is no longer `expected`. In a bucket, that is one step."""
    if not is_local(target):
        found, tag = _buckets(target).head(target)
        return found == expected and _buckets(target).copy_if(source, target, tag)
    if is_unchanged := stat(target) == expected:
        publish({target: source.path})
    return is_unchanged


def remove(*paths: str) -> None:
    """Removes those of the files that are there."""
    if paths and not is_local(paths[0]):
        _store(paths[0]).remove(paths)
        return
    for path in paths:
        Path(path).unlink(missing_ok=True)


def remove_folder(folder: str) -> None:
    if not is_local(folder):
        remove(*(file.path for file in files_under(folder)))
    elif os.path.exists(folder):
        shutil.rmtree(folder, ignore_errors=True)


def make_private_folder(path: str | Path) -> None:
    """Makes a folder of ours, or closes one that is there to others. Its parents get the usual mode."""
    if is_local(str(path)):
        os.makedirs(path, mode=0o700, exist_ok=True)
        if (mode := os.stat(path).st_mode) & 0o077:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(path, mode & 0o7700)


@contextmanager
def locked(path: str) -> Iterator[Callable[[], None]]:
    """Keeps other commits out. Gives a function that raises `JobError` if the lock has been lost.

    In a bucket the lock is the object at `path`. Locally it is that path's folder, so as to leave no file.
    """
    if not is_local(path):
        from beam_llm.core.stores.lease import Lease

        with Lease(_buckets(path), path) as lease:
            yield lease.confirm
        return
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield lambda: None
    finally:
        os.close(descriptor)


def _glob(root: str, pattern: str) -> list[File]:
    names = glob.iglob(pattern, root_dir=root or "/", recursive=True)
    return sorted(file for name in names if (file := stat(f"{root}/{name}")))


def _walk(folder: str, named: str) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names if name.startswith(named))


def _make_folders(folder: Path, mode: int) -> None:
    """Unlike `mkdir(parents=True)`, gives `mode` to all that it makes."""
    try:
        folder.mkdir(mode, exist_ok=True)
    except FileNotFoundError:
        if folder.parent == folder:
            raise
        _make_folders(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)


def _store(url: str) -> "Store":
    from beam_llm.core.stores import store_for

    return store_for(url)


def _buckets(url: str) -> "Buckets":
    from beam_llm.core.stores import buckets_for

    return buckets_for(url)
