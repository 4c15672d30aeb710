"""Reads an image's file or URL. A cell names it, so it must lie under `image_root` or on `image_hosts`."""

import functools
import os
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urljoin

import urllib3

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.models.base import without_secrets

MAX_BYTES = 20 << 20
READERS = 16
"""How many threads read at once."""
_MAX_NAME_CHARS = 8192
_MAX_REDIRECTS = 5
_SILENCE_SECS = 30.0
_RETRY = urllib3.Retry(
    3, status_forcelist=(429, 500, 502, 503, 504), backoff_factor=0.5, respect_retry_after_header=False
)
# Parsers disagree on where the host is beside a user name, a backslash or an escape. This takes none.
_AUTHORITY = re.compile(r"(https?)://([\w.:\[\]-]+)(?:[/?#]|\Z)", re.ASCII | re.IGNORECASE)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class ImageSources:
    root: str | None
    hosts: tuple[str, ...]

    @classmethod
    def of(cls, root: str | None, hosts: tuple[str, ...] | None) -> Self:
        """Raises `ConfigurationError`."""
        if root:
            try:
                root = storage.canonical(storage.table_path(root)).rstrip("/") + "/"
            except ConfigurationError as error:
                raise ConfigurationError(f"image_root: {error}") from None
            if storage.is_local(root) and not os.path.isdir(root):
                raise ConfigurationError(f"image_root: {root} is not a folder. Name the images' folder.")
        return cls(root, hosts or ())

    def read(self, name: str) -> bytes:
        """At most one byte more than `MAX_BYTES`. Raises `RowError`."""
        if len(name) > _MAX_NAME_CHARS or re.search("[\0-\x1f\ud800-\udfff]", name):
            raise refusal(name, "is no path, URL or image in base64.")
        if re.match("(?i)https?:", name):
            return self._fetch(name)
        path = self._path(name)
        try:
            with storage.explained("be read"), storage.open(path, MAX_BYTES + 1) as stream:
                return stream.read(MAX_BYTES + 1)
        except ValueError as error:
            raise refusal(name, str(error)) from None

    def _path(self, name: str) -> str:
        if not self.root:
            raise refusal(name, "is a path. Set image_root to the folder that holds the images.")
        path = name.removeprefix("file://")
        if storage.is_local(self.root):
            # Links are resolved, so none leads out.
            path = os.path.realpath(os.path.join(self.root, path)) if storage.is_local(path) else path
        elif storage.is_local(path) and not path.startswith("/"):
            path = self.root + path.removeprefix("./")
        if not path.startswith(self.root) or ".." in path.split("/"):
            raise refusal(name, f"is not under image_root ({self.root}).")
        if storage.is_local(path) and not os.path.isfile(path):  # A pipe would block its reader for good.
            raise refusal(name, f"is not a file in {self.root}")
        return path

    def _fetch(self, first_url: str) -> bytes:
        url = first_url
        for _ in range(_MAX_REDIRECTS + 1):
            if not self._is_allowed(url):
                subject = "is" if url is first_url else f"redirects to {_shown(url)}, which is"
                raise refusal(first_url, f"{subject} not on image_hosts ({', '.join(self.hosts) or 'none'}).")
            try:
                with _http().request("GET", url, redirect=False, preload_content=False) as response:
                    if response.status == 200:
                        return response.read(MAX_BYTES + 1)
                    if not (location := response.get_redirect_location()):
                        raise refusal(first_url, f"cannot be read: HTTP {response.status}.")
                    url = urljoin(url, location)
            except (urllib3.exceptions.HTTPError, ValueError) as error:
                reason = without_secrets(str(getattr(error, "reason", error)))
                raise refusal(first_url, f"cannot be read: {reason}") from None
        raise refusal(first_url, f"redirects more than {_MAX_REDIRECTS} times.")

    def _is_allowed(self, url: str) -> bool:
        if not (found := _AUTHORITY.match(url)):
            return False
        port = _DEFAULT_PORTS[found[1].lower()]
        host = found[2].lower().removesuffix(port)
        return host in self.hosts or host + port in self.hosts


@functools.cache
def _http() -> urllib3.PoolManager:
    return urllib3.PoolManager(maxsize=READERS, timeout=_SILENCE_SECS, retries=_RETRY)


def _shown(name: str) -> str:
    """A URL's query may be a signature."""
    return repr(without_secrets(name[:200]))


def refusal(source: bytes | str, problem: str) -> RowError:
    name = _shown(source) if isinstance(source, str) else f"of {len(source):,} bytes"
    return RowError("invalid_input", f"the image {name} {problem}")
