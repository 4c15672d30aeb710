"""Small files and folders, local or on any file system that Beam knows."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    """A path that means the same in any working folder."""
    path = path.removeprefix("file://")
    return os.path.abspath(os.path.expanduser(path)) if is_local(path) else path.rstrip("/")


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else bool(_file_systems().exists(path))


def read(path: str) -> bytes:
    if is_local(path):
        return Path(path).read_bytes()
    with _file_systems().open(path, compression_type="uncompressed") as file:
        return bytes(file.read())


def write(path: str, data: bytes, *, private: bool = True) -> None:
    """The file appears whole or not at all.

    A local one, and any folder that is made for it, is for its owner alone unless `private` is false.
    """
    if is_local(path):
        draft = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
        _make_folders(draft.parent, 0o700 if private else 0o777)
        try:
            draft.touch(0o600 if private else 0o666, exist_ok=False)
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    else:
        with _file_systems().create(path, compression_type="uncompressed") as file:
            file.write(data)


def make_private_folder(path: str | Path) -> None:
    """Makes a folder of ours, or closes one that is there to others. Its parents get the usual mode."""
    if is_local(str(path)):
        os.makedirs(path, mode=0o700, exist_ok=True)
        if (mode := os.stat(path).st_mode) & 0o077:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(path, mode & 0o7700)


def _make_folders(folder: Path, mode: int) -> None:
    """Unlike `mkdir(parents=True)`, gives `mode` to all that it makes."""
    try:
        folder.mkdir(mode, exist_ok=True)
    except FileNotFoundError:
        if folder.parent == folder:
            raise
        _make_folders(folder.parent, mode)
        folder.mkdir(mode, exist_ok=True)


def files_under(folder: str) -> list[str]:
    if is_local(folder):
        return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
    return [file.path for file in _file_systems().match([f"{folder}/**"])[0].metadata_list]


def remove_file(path: str) -> None:
    if is_local(path):
        Path(path).unlink(missing_ok=True)
    elif exists(path):
        _file_systems().delete([path])


def remove_folder(folder: str) -> None:
    if is_local(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif files := files_under(folder):
        _file_systems().delete(files)


def _file_systems() -> Any:
    from apache_beam.io.filesystems import FileSystems  # Takes seconds, which local files need not pay.

    return FileSystems
