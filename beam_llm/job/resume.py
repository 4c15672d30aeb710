"""What lets the same command pick up where it stopped: the checkpoint's place, and the run's token."""

import hashlib
import json
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from beam_llm.core import progress, storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.paths import cache_home


def default_checkpoint(temp_location: str | None, *names: Any) -> str:
    """A folder for the input, model and output that `names` stand for.

    Other options are left out, so that a run whose options were fixed still finds its answers.
    """
    parent = f"{storage.absolute(temp_location)}/beam-llm-checkpoints" if temp_location else None
    return f"{parent or cache_home() / 'checkpoints'}/{_digest(names)}"


@dataclass(frozen=True)
class RunRecord:
    """A run whose success nobody has seen yet, kept in its checkpoint. docs/resume.md describes it."""

    path: str
    token: str
    attempts: tuple[str, ...] = ()
    """Every launch so far. One that was killed may have left staged files."""
    input_version: str | None = None
    input_digest: str | None = None
    """Of the rows' content. It is written just before the commit."""
    committed: dict[str, str] | None = None
    """Once the commit is made: its `token`, the job's `settings`, and the version of the `output`."""

    @classmethod
    def find(cls, root: str, *names: Any) -> Self:
        """The unfinished run that `names` stand for, or a new one."""
        path = f"{root}/v1/runs/{_digest(names)}.json"
        try:
            text = storage.read(path) if storage.exists(path) else None
        except Exception as error:  # Each file system has errors of its own.
            raise ConfigurationError(
                f"cannot read the checkpoint {root} ({error}). Check checkpoint_path or temp_location."
            ) from None
        if text is None:
            return cls(path, uuid.uuid4().hex)
        try:
            stored = json.loads(text)
            later = (stored.get(name) for name in ("input_version", "input_digest", "committed"))
            return cls(path, stored["token"], tuple(stored["attempts"]), *later)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ConfigurationError(
                f"{path} is damaged, so it cannot tell whether the last run committed. "
                "Look at the output, then remove that file."
            ) from None

    def resume(self, attempt: str, input_version: str | None, read_digest: Callable[[], str]) -> Self:
        """The record of a new launch. It keeps the token only if the input is still the same."""
        if input_version is not None and input_version == self.input_version:
            is_same = True
        elif self.input_digest is not None:  # The run may have committed. A file may only have been touched.
            is_same = read_digest() == self.input_digest
        else:
            is_same = self.input_version is None
        run = self if is_same else type(self)(self.path, uuid.uuid4().hex, self.attempts)
        return replace(run, attempts=(*self.attempts, attempt), input_version=input_version)

    def save(self) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "path"}
        storage.write(self.path, json.dumps({"version": 2, **fields}).encode())


def forget_run(path: str, token: str) -> None:
    """Removes the record of the run that committed `token`. The same command is then a new run.

    That is a job's very last storage call, since a crash after it would look like a crash before it.
    """
    try:
        stored = json.loads(storage.read(path)) if storage.exists(path) else {}
        if token not in (stored.get("token"), (stored.get("committed") or {}).get("token")):
            return
        root = Path(path).parents[2]
        if root.parent == cache_home() / "checkpoints" and len(storage.files_under(str(root))) == 1:
            trash_folder().mkdir(mode=0o700, exist_ok=True)
            root.rename(trash_folder() / uuid.uuid4().hex)
        else:
            storage.remove(path)
    except Exception as error:  # Each file system has errors of its own.
        progress.warn(f"Could not remove {path} ({error}), so the same job will count as already done.")


def trash_folder() -> Path:
    """Where emptied default checkpoints wait for the next launch to delete them."""
    return cache_home() / "trash"


def trial_marker(temp_location: str | None, output: str) -> str:
    """The file that holds the output's version, if a trial wrote it."""
    return f"{default_checkpoint(temp_location, output)}.trial"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
