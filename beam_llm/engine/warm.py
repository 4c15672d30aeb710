"""This user's managed engines on this machine, some of which are kept warm with no job to use them."""

import fcntl
import json
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.locks import is_locked, try_lock
from beam_llm.engine.supervisor import kept_secs

_POLL_SECS = 0.025
_STOP_WAIT_SECS = 15


@dataclass(frozen=True)
class EngineFolder:
    """What a supervisor shares with its clients. `supervisor` describes the files."""

    path: Path

    @classmethod
    def of(cls, server_key: str) -> "EngineFolder":
        return cls(_private_folder() / server_key)

    @property
    def is_running(self) -> bool:
        return (self.path / "alive").exists() and is_locked(self.path / "alive")

    @property
    def is_in_use(self) -> bool:
        with (self.path / "lease").open("a") as lease:
            # Clients share the lease. A supervisor that is stopping has it to itself.
            return not try_lock(lease, fcntl.LOCK_EX) and try_lock(lease, fcntl.LOCK_SH)

    @property
    def kept_secs(self) -> float:
        return kept_secs(self.path)

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file's content. Empty if it has not been written."""
        with suppress(FileNotFoundError):
            return dict(json.loads((self.path / name).read_text()))
        return {}

    def keep(self, secs: float) -> IO[str]:
        """Keeps the servers until the returned file has been closed for `secs`."""
        file = open(os.open(self.path / "keep", os.O_WRONLY | os.O_CREAT, 0o600), "w")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_SH)
        # Overwritten in place, since the supervisor would take an empty file for "stop".
        print(f"{secs:<32}", file=file, flush=True)
        return file

    def stop(self) -> None:
        """Stops the servers now or, if some process uses them, once none does."""
        with suppress(FileNotFoundError):
            os.truncate(self.path / "keep", 0)
        self.wait_for_stop()

    def wait_for_stop(self) -> None:
        """Waits until the servers are gone, unless they are kept or some process still uses them."""
        deadline = time.monotonic() + _STOP_WAIT_SECS
        while self.is_running and not (self.kept_secs or self.is_in_use) and time.monotonic() < deadline:
            time.sleep(_POLL_SECS)


def running_engines() -> list[EngineFolder]:
    folders = (EngineFolder(path) for path in sorted(_private_folder().iterdir()))
    return [folder for folder in folders if folder.is_running]


def _private_folder() -> Path:
    """On the machine's own disk, since a home folder may be shared between machines."""
    folder = Path(tempfile.gettempdir()) / f"beam-llm-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise ConfigurationError(f"{folder} belongs to another user. Remove it, or set TMPDIR.")
    storage.make_private_folder(folder)
    return folder
