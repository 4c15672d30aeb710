"""Data sets on the Hugging Face Hub, as `hf://datasets/ORG/NAME[@REVISION]/PATH`."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import BinaryIO
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.hf_api import DatasetInfo, RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.storage import HUB_DATASETS, File
from beam_llm.core.stores.base import Store, having_name, open_by_ranges

_URL = re.compile(
    rf"{HUB_DATASETS}(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<name>.*))?",
    re.ASCII | re.DOTALL,
)
_CARD = "README.md"
_IS_CALLING = ContextVar("is_calling", default=False)

# These log each URL, and a signed link to a private file works for whoever reads the log.
for _name in ("httpx", "httpx2"):
    logging.getLogger(_name).addFilter(lambda _: not _IS_CALLING.get())


def pin(url: str) -> str:
    """The URL with the commit that its revision means now."""
    repo, _, name = _parse(url)
    return f"{HUB_DATASETS}{repo}@{_describe(url).sha}/{name}".rstrip("/")


def needs_token(url: str) -> bool:
    found = _describe(url)
    return bool(found.private or found.gated)


class HubDatasets(Store):
    """Takes pinned URLs. A commit's files never change, so a process lists each folder once."""

    def stat(self, path: str) -> File | None:
        repo, commit, name = _parse(path)
        size = _sizes(repo, commit, name.rpartition("/")[0], False).get(name)
        return None if size is None else File(path, size, 0.0)

    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        repo, commit, start = _parse(prefix)
        files = (
            File(f"{HUB_DATASETS}{repo}@{commit}/{name}", size, 0.0)
            for name, size in _sizes(repo, commit, start.rpartition("/")[0], recursive).items()
            if name.startswith(start) and name != _CARD
        )
        return having_name(files, named)

    def open(self, path: str, read_ahead: int) -> BinaryIO:
        repo, commit, name = _parse(path)
        url = hf_hub_url(repo, name, repo_type="dataset", revision=commit, endpoint=_api().endpoint)

        def fetch(span: str) -> bytes:
            # A compressed reply would not be the bytes of the range.
            headers = {
                **build_hf_headers(library_name="beam-llm"),
                "Range": span,
                "Accept-Encoding": "identity",
            }
            with _calling(repo, commit):
                reply = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
                hf_raise_for_status(reply)
            return reply.content

        return open_by_ranges(self, path, read_ahead, fetch)


def _parse(url: str) -> tuple[str, str, str]:
    if not (found := _URL.fullmatch(url)):
        raise ConfigurationError(f"{url} is not {HUB_DATASETS}ORG/NAME[@REVISION][/PATH].")
    return found["repo"], unquote(found["revision"] or "main"), found["name"] or ""


def _describe(url: str) -> DatasetInfo:
    repo, revision, _ = _parse(url)
    with _calling(repo, revision):
        return _api().dataset_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)


@functools.lru_cache(maxsize=1024)
def _sizes(repo: str, commit: str, folder: str, recursive: bool) -> Mapping[str, int]:
    with _calling(repo, commit):
        try:
            tree = _api().list_repo_tree(
                repo, folder or None, recursive=recursive, revision=commit, repo_type="dataset"
            )
            return {item.path: item.size for item in tree if isinstance(item, RepoFile)}
        except EntryNotFoundError:
            return {}


def _api() -> HfApi:
    return HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, library_name="beam-llm")


@contextmanager
def _calling(repo: str, revision: str) -> Iterator[None]:
    """Replaces the library's errors, which may quote a signed link or a malformed token."""
    previous = _IS_CALLING.set(True)
    try:
        yield
    except GatedRepoError:
        raise ConfigurationError(
            f'the data set "{repo}" is gated. Accept its terms at https://huggingface.co/datasets/{repo}, '
            "and set HF_TOKEN to a token of that account."
        ) from None
    except RevisionNotFoundError:
        raise ConfigurationError(
            f'the data set "{repo}" has no branch, tag or commit "{revision}".'
        ) from None
    except HfHubHTTPError as error:
        if (status := error.response.status_code) not in (401, 403, 404):
            raise ConnectionError(f'the Hugging Face Hub answered HTTP {status} for "{repo}"') from None
        raise ConfigurationError(
            f'the Hugging Face Hub has no data set "{repo}", or denies access (HTTP {status}). '
            "Check the spelling; a private data set needs a valid HF_TOKEN."
        ) from None
    except Exception as error:  # The HTTP library, and so its errors, differ between releases.
        raise ConnectionError(f"the Hugging Face Hub cannot be reached ({type(error).__name__})") from None
    finally:
        _IS_CALLING.reset(previous)
