"""The models on this machine. The layout is a stored format, described in docs/models.md.

A change that an earlier release could misread needs a new `_LAYOUT`.
"""

import dataclasses
import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from beam_llm.core import storage
from beam_llm.core.errors import BeamLLMError, ConfigurationError, EngineError
from beam_llm.core.options import ModelOptions
from beam_llm.core.paths import cache_home
from beam_llm.models.base import ModelFile, OnProgress, ResolvedModel, describe_error, digest
from beam_llm.models.checksums import has_size, is_intact
from beam_llm.models.contents import is_weights
from beam_llm.models.local import LocalFolder
from beam_llm.models.transfer import download, read_small, run_each

_LAYOUT = "v1"


def fetch_model(
    model: ResolvedModel,
    options: ModelOptions,
    *,
    tokenizer_only: bool = False,
    on_progress: OnProgress | None = None,
) -> Path:
    """A local folder that holds `model`, whole and verified. Safe to call from many processes at once.

    A model that already is a local folder is returned in place.

    Args:
        model: What `resolve_model` gave, on this machine or another.
        options: The cache's place, and the download's limits.
        tokenizer_only: Leaves the weights out.
        on_progress: Called on this thread with the bytes done and the bytes in all, while this call
            is the one that fills the folder.

    Raises:
        EngineError: The transfer failed, was corrupt, or took too long. Finished files are kept.
        ConfigurationError: The disk is too small, access is denied, or the files changed since launch.
    """
    if isinstance(model.source, LocalFolder) and model.source.holds_in_place(model.files):
        return Path(model.source.path)
    root = _root(options)
    entry = _Entry(root, model, tokenizer_only)
    deadline = time.monotonic() + options.download_timeout_secs
    try:
        if not entry.is_published():
            from filelock import FileLock  # Slow to load, and only a download needs it.

            if not options.model_cache_dir:
                storage.make_private_folder(root.parent)
            entry.home.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.folder.with_suffix(".lock"), timeout=options.download_timeout_secs):
                if not entry.is_published():
                    entry.build(options.download_workers, deadline, on_progress)
    except BeamLLMError:
        raise
    except TimeoutError:
        raise EngineError(
            f"the download of {model.name} took more than {options.download_timeout_secs:g} s. "
            "Raise download_timeout_secs; the files that are finished are kept."
        ) from None
    except OSError as error:
        raise ConfigurationError(
            f"model_cache_dir: cannot store {model.name} in {root} ({describe_error(error)})."
        ) from error
    if not tokenizer_only:
        for name in model.offline_names:
            _try_write(_pointer(root, name), {"name": name, "entry": entry.home.name})
    return entry.folder


def read_model_file(model: ResolvedModel, name: str, options: ModelOptions) -> bytes | None:
    """A small file of the model, if it has one of that name. Adds nothing to the cache."""
    file = next((file for file in model.files if file.name == name), None)
    cached = filter(None, (find_cached(each, options) for each in model.offline_names))
    return read_small(model.source, file, [folder for _, _, folder in cached]) if file else None


def find_cached(name: str, options: ModelOptions) -> tuple[str, list[ModelFile], Path] | None:
    """The identity, files and folder of the model last fetched under one of its `offline_names`."""
    root = _root(options)
    try:
        folder = root / _read(_pointer(root, name))["entry"] / "model"
        receipt = _read(folder.with_suffix(".json"))
        known = [field.name for field in dataclasses.fields(ModelFile)]
        files = [ModelFile(**{key: file[key] for key in known}) for file in receipt["files"]]
        whole = all(has_size(folder / file.name, file) for file in files)
        return (receipt["identity"], files, folder) if whole else None
    except (KeyError, TypeError):
        return None


class _Entry:
    """One folder in the cache: a whole model, or all of it but the weights."""

    def __init__(self, root: Path, model: ResolvedModel, tokenizer_only: bool) -> None:
        slug = re.sub(r"[^\w.-]+", "-", model.identity.rpartition("@")[0], flags=re.ASCII)[-80:].strip("-.")
        key = digest([model.identity, [(file.name, file.size) for file in model.files]])
        self.home = root / f"{slug}-{key}"
        self.folder = self.home / ("tokenizer" if tokenizer_only else "model")
        self._sibling = self.home / ("model" if tokenizer_only else "tokenizer")
        self._receipt = self.folder.with_suffix(".json")
        self._model = model
        self._files = [file for file in model.files if not (tokenizer_only and is_weights(file))]

    def is_published(self) -> bool:
        """Whether the folder is complete. Only files touched since their check are read again."""
        if not all(has_size(self.folder / file.name, file) for file in self._files):
            return False
        try:
            touched = self._touched()
            if not all(file.checksum and is_intact(self.folder / file.name, file) for file in touched):
                return False
            if touched:
                _try_write(self._receipt, self._describe(self.folder))
        except FileNotFoundError:  # Another process found the same damage, and is fixing it.
            return False
        return True

    def build(self, workers: int, deadline: float, on_progress: OnProgress | None) -> None:
        """Collects the files in a sibling folder, and publishes it with one rename. Needs the lock."""
        pending, scratch = self.folder.with_suffix(".partial"), self.folder.with_suffix(".tmp")
        self._unpublish(pending)
        shutil.rmtree(scratch, ignore_errors=True)
        pending.mkdir(exist_ok=True)
        scratch.mkdir(exist_ok=True)
        total, reused, missing = sum(file.size for file in self._files), 0, []

        def report(downloaded: int = 0) -> None:
            if on_progress:
                on_progress(reused + downloaded, total)

        try:
            find = partial(self._find_copy, pending)
            for file, found in run_each(find, self._files, workers, deadline, report):
                if found:
                    _link(found, pending / file.name)
                    reused += file.size
                else:
                    (pending / file.name).unlink(missing_ok=True)
                    missing.append(file)
            self._check_space(missing)
            download(self._model.source, missing, pending, scratch, workers, deadline, report)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _write(self._receipt, self._describe(pending))
        pending.rename(self.folder)

    def _touched(self) -> list[ModelFile]:
        checked = _read(self._receipt).get("mtimes_ns", {})
        now = self._describe(self.folder)["mtimes_ns"]
        return [file for file in self._files if checked.get(file.name) != now[file.name]]

    def _unpublish(self, pending: Path) -> None:
        """Renames a damaged folder to `pending`, and keeps the files that a checksum can verify."""
        if not self.folder.exists():
            return
        shutil.rmtree(pending, ignore_errors=True)
        self.folder.rename(pending)
        for file in self._files:
            if file.checksum is None:
                (pending / file.name).unlink(missing_ok=True)

    def _find_copy(self, pending: Path, file: ModelFile) -> Path | None:
        """An intact copy from an interrupted download, or from elsewhere on this machine."""
        sibling = [self._sibling / file.name] if file.checksum else []
        places = (pending / file.name, *sibling, *self._model.source.on_disk(file))
        return next((path for path in places if is_intact(path, file)), None)

    def _check_space(self, files: Sequence[ModelFile]) -> None:
        needed, free = sum(file.size for file in files), shutil.disk_usage(self.home).free
        if needed > free:
            raise ConfigurationError(
                f"{self._model.name} needs {needed / 1e9:.1f} GB more in {self.home.parent}, which has "
                f"{free / 1e9:.1f} GB free. Set model_cache_dir to a larger disk or, on Dataflow, "
                "raise disk_size_gb."
            )

    def _describe(self, folder: Path) -> dict[str, Any]:
        return {
            "identity": self._model.identity,
            "files": [dataclasses.asdict(file) for file in self._files],
            "mtimes_ns": {file.name: (folder / file.name).stat().st_mtime_ns for file in self._files},
        }


def _link(found: Path, target: Path) -> None:
    if found == target:
        return
    target.unlink(missing_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(found.resolve(), target)
    except OSError:  # It is on another file system, or another user owns it.
        target.symlink_to(found.resolve())


def _root(options: ModelOptions) -> Path:
    chosen = options.model_cache_dir
    if chosen and "://" in chosen:
        raise ConfigurationError("model_cache_dir: expected a folder on the machine's own disk, not a URL.")
    return (Path(chosen).expanduser().absolute() if chosen else cache_home() / "models") / _LAYOUT


def _pointer(root: Path, name: str) -> Path:
    return root / "names" / f"{digest(name)}.json"


def _read(path: Path) -> dict[str, Any]:
    """A record, or nothing if it is missing or damaged: all records can be made again."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _write(path: Path, record: dict[str, Any]) -> None:
    storage.write(str(path), json.dumps(record, indent=1).encode(), private=False)


def _try_write(path: Path, record: dict[str, Any]) -> None:
    """Writes an optional record. Errors are ignored, so that a read-only cache still works."""
    if _read(path) != record:
        with suppress(OSError):
            _write(path, record)
