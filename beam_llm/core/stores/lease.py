"""A lock in a bucket: an object that its holder keeps rewriting."""

import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from beam_llm.core import progress
from beam_llm.core.errors import JobError
from beam_llm.core.stores.base import Buckets

EXPIRY_SECS = 30.0
_RENEW_SECS = 5.0
_POLL_SECS = 0.25


class Lease:
    """Whoever sees it unchanged for `EXPIRY_SECS` takes it over, so no two clocks are ever compared.

    A holder that was only paused for that long learns of the loss from `confirm`.
    """

    def __init__(self, store: Buckets, path: str) -> None:
        self._store, self._path = store, path
        self._tag: str | None = None
        self._renewing, self._released = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        self._write(None)
        seen, since = None, 0.0
        while not self._tag:
            time.sleep(_POLL_SECS)
            _, tag = self._store.head(self._path)
            if tag != seen:
                seen, since = tag, time.monotonic()
            if tag is None or time.monotonic() - since >= EXPIRY_SECS:
                self._write(tag)
        threading.Thread(target=self._renew, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        try:
            if self._is_held():
                self._store.remove([self._path])
        except Exception as error:  # That must not hide how the commit ended.
            progress.warn(f"Could not remove {self._path} ({error}). The next commit will take it over.")

    def confirm(self) -> None:
        if not self._is_held():
            raise JobError(
                f"this commit stalled, and another job took over its lock {self._path}. Run this one again."
            )

    def _is_held(self) -> bool:
        with self._renewing:
            return self._store.head(self._path)[1] == self._tag

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECS):
            with self._renewing, suppress(Exception):  # The next renewal may get through.
                if not self._released.is_set():
                    self._write(self._tag)

    def _write(self, tag: str | None) -> None:
        # An ETag is a digest of the contents, so they must be new each time.
        self._tag = self._store.write_if(self._path, uuid.uuid4().hex.encode(), tag) or self._tag
