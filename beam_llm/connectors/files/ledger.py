"""Remembers which tokens have been committed, since plain files have no transaction log."""

import hashlib
import json
from collections.abc import Callable

from beam_llm.core import storage


class Ledger:
    """A hidden file beside the output.

    It cannot change in the same step as the output. So an append first records the files that it is
    about to publish, and whoever comes after a crash looks at them to learn whether it got through.
    """

    def __init__(self, path: str, scratch: str, confirm_lock: Callable[[], None]) -> None:
        self._path, self._scratch, self.confirm_lock = path, scratch, confirm_lock
        self._tokens: list[str] = []
        self._pending: dict[str, int] = {}
        """The size, by name, that the last token's files will have. Empty once they are known to."""
        if storage.stat(path):
            stored = json.loads(storage.read(path))
            self._tokens, self._pending = stored["tokens"], stored["pending"]

    def __contains__(self, token: str) -> bool:
        return _digest(token) in self._tokens

    def is_confirmed(self, token: str) -> bool:
        """Whether the token is known to have committed, without `recover`."""
        return _digest(token) in (self._tokens[:-1] if self._pending else self._tokens)

    def recover(self, list_output: Callable[[], list[storage.File]], *, sharded: bool) -> None:
        """Resolves an append that was cut short: it counts if it is all there, and else is undone."""
        if not self._pending:
            return
        output = {file.path.rpartition("/")[2]: file for file in list_output()}
        found = {name: output[name] for name in self._pending if name in output}
        if {name: file.size for name, file in found.items()} != self._pending:
            self._tokens.pop()
            if sharded:
                storage.remove(*(file.path for file in found.values()))
        self.finish()

    def begin(self, token: str, sizes: dict[str, int]) -> None:
        self._tokens.append(_digest(token))
        self._pending = sizes
        self._save()

    def finish(self) -> None:
        self._pending = {}
        self._save()

    def forget(self) -> None:
        if self._tokens:
            self._tokens = []
            self.finish()

    def _save(self) -> None:
        self.confirm_lock()
        if not self._tokens:
            storage.remove(self._path)
            return
        with storage.create(self._scratch) as stream:
            stream.write(json.dumps({"tokens": self._tokens, "pending": self._pending}).encode())
        storage.publish({self._path: self._scratch})


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="surrogatepass")).hexdigest()[:32]
