"""Models on the Hugging Face Hub, pinned to a commit.

Files come by `http_get`, the function under `snapshot_download`. `snapshot_download` itself prefers Xet,
which cannot be cancelled at a deadline and may buffer gigabytes.
"""

import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_token,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.file_download import http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, tqdm

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.core.options import ModelOptions
from beam_llm.models.base import (
    BLOCK_BYTES,
    ModelFile,
    ModelStore,
    ResolvedModel,
    describe_error,
    without_secrets,
)
from beam_llm.models.cache import find_cached
from beam_llm.models.contents import ADAPTER_CONFIG, CONFIG, inspect_model
from beam_llm.models.secrets import read_token
from beam_llm.models.transfer import launch_pauses

_LOG = logging.getLogger(__name__)

# With the default of 10 MiB, each file in progress takes about 50 MB. There is no argument for this.
constants.DOWNLOAD_CHUNK_SIZE = BLOCK_BYTES

_COMMIT = re.compile(r"[0-9a-f]{40}")
_DESTINATION: ContextVar[Path] = ContextVar("destination")
"""The file that this thread is downloading, if any."""


def _hide_signatures(record: logging.LogRecord) -> bool:
    """The libraries log URLs, and a signed link to gated weights works for whoever reads the log."""
    if _DESTINATION.get(None):
        record.msg, record.args = without_secrets(record.getMessage()), None
    return True


for _name in ("httpx", "httpx2", "huggingface_hub.file_download", "huggingface_hub.utils._http"):
    logging.getLogger(_name).addFilter(_hide_signatures)


class _HiddenProgressBar(tqdm):
    """Draws nothing. It is called for each chunk, so it also stops a cancelled download."""

    def __init__(self, **_: Any) -> None:
        super().__init__(disable=True)

    def update(self, n: float | None = 1) -> None:
        _DESTINATION.get().stat()


@dataclass(frozen=True)
class HubCommit(ModelStore):
    """The machine that reads finds the token: in `token_secret`, or else in its environment."""

    repo: str
    commit: str
    token_secret: str | None = None

    def needs_local_login(self) -> bool:
        if self.token_secret or constants.HF_HUB_OFFLINE or not get_token():
            return False
        url = hf_hub_url(self.repo, CONFIG, revision=self.commit, endpoint=_endpoint())
        try:
            get_hf_file_metadata(url, token=False, library_name="beam-llm")
        except EntryNotFoundError:  # An adapter has no such file, which the Hub tells only to its readers.
            return False
        except Exception as error:  # A network error says nothing about access.
            return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        return False

    def on_disk(self, file: ModelFile) -> Iterator[Path]:
        home = _standard_cache(self.repo)
        yield home / "snapshots" / self.commit / file.location
        if file.checksum:  # Another commit may have brought the same file.
            yield home / "blobs" / file.checksum.partition(":")[2]

    def save(self, file: ModelFile, path: Path, connections: int = 1) -> None:
        if constants.HF_HUB_OFFLINE:
            raise ConfigurationError(f"{file.name} of {self.repo} is not cached, and HF_HUB_OFFLINE is set.")
        url = hf_hub_url(self.repo, file.location, revision=self.commit, endpoint=_endpoint())
        headers = build_hf_headers(token=_token(self.token_secret), library_name="beam-llm")
        previous = _DESTINATION.set(path)
        try:
            with path.open("ab") as stream:
                http_get(
                    url, stream, resume_size=stream.tell(), headers=headers, tqdm_class=_HiddenProgressBar
                )
        except HfHubHTTPError as error:
            _raise_if_refused(error, self.repo, self.commit)
            raise
        finally:
            _DESTINATION.reset(previous)


def resolve_hub(options: ModelOptions) -> ResolvedModel:
    """Asks the Hub what the revision means now, and falls back on what this machine has."""
    repo, revision = options.model_name, options.revision or "main"
    read_token.cache_clear()  # The secret may have a new version since the last job.
    model = _from_own_cache(repo, revision, options) if _COMMIT.fullmatch(revision) else None
    if model and not model.missing_modules:
        return model
    if constants.HF_HUB_OFFLINE:
        if model := _from_either_cache(repo, revision, options):
            return model
        raise ConfigurationError(f"{_not_cached(repo, revision)}, and HF_HUB_OFFLINE is set.")
    for pause in (0, *launch_pauses()):
        time.sleep(pause)
        try:
            commit, listing = _list_files(repo, revision, _token(options.hf_token_secret))
        except ConfigurationError:
            raise
        except Exception as error:  # The HTTP library, and so its errors, differ between releases.
            if isinstance(error, HfHubHTTPError):
                _raise_if_refused(error, repo, revision)
            cause = describe_error(error)
        else:
            return _inspect(options, revision, commit, listing)
        if model := _from_either_cache(repo, revision, options):
            _LOG.warning("The Hub cannot be reached (%s). Using the cached %s.", cause, model.identity)
            return model
    raise EngineError(f"{_not_cached(repo, revision)}, and the Hugging Face Hub cannot be reached ({cause}).")


def _not_cached(repo: str, revision: str) -> str:
    return f'model_name: "{repo}" is not a folder, revision "{revision}" is not cached in full'


def _token(secret: str | None) -> str | None:
    return read_token(secret) if secret else None


def _list_files(repo: str, revision: str, token: str | None) -> tuple[str, list[ModelFile]]:
    api = HfApi(endpoint=_endpoint(), token=token, library_name="beam-llm")
    commit = api.model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
    if not commit or not _COMMIT.fullmatch(commit):
        raise ValueError("the answer names no commit")
    return commit, [
        ModelFile(item.path, item.size, item.path, _checksum(item.lfs.sha256 if item.lfs else item.blob_id))
        for item in api.list_repo_tree(repo, revision=commit, recursive=True)
        if isinstance(item, RepoFile)
    ]


def _from_either_cache(repo: str, revision: str, options: ModelOptions) -> ResolvedModel | None:
    own = _from_own_cache(repo, revision, options)
    if own and not own.missing_modules:
        return own
    return _from_standard_cache(repo, revision, options) or own


def _from_own_cache(repo: str, revision: str, options: ModelOptions) -> ResolvedModel | None:
    if not (found := find_cached(f"hf:{repo}@{revision}", options)):
        return None
    identity, files, folder = found
    return _inspect(options, revision, identity.rpartition("@")[2], files, folder)


def _from_standard_cache(repo: str, revision: str, options: ModelOptions) -> ResolvedModel | None:
    found = (try_to_load_from_cache(repo, name, revision=revision) for name in (CONFIG, ADAPTER_CONFIG))
    if not (config := next((path for path in found if isinstance(path, str)), None)):
        return None
    snapshot = Path(config).parent
    listing = []
    for path in filter(Path.is_file, snapshot.rglob("*")):
        name = path.relative_to(snapshot).as_posix()
        # A snapshot's files are links to blobs that are named by their checksums.
        checksum = _checksum(path.readlink().name) if path.is_symlink() else None
        listing.append(ModelFile(name, path.stat().st_size, name, checksum))
    try:
        return _inspect(options, revision, snapshot.name, listing)
    except (ConfigurationError, EngineError):  # That cache may hold only some of the model's files.
        return None


def _inspect(
    options: ModelOptions, revision: str, commit: str, listing: list[ModelFile], *nearby: Path
) -> ResolvedModel:
    repo = options.model_name
    identity, source = f"hf:{repo}@{commit}", HubCommit(repo, commit, options.hf_token_secret)
    model = inspect_model(repo, source, listing, identity=identity, pinned=True, nearby=nearby)
    return dataclasses.replace(model, offline_names=(f"hf:{repo}@{revision}", identity))


def _raise_if_refused(error: HfHubHTTPError, repo: str, revision: str) -> None:
    if isinstance(error, GatedRepoError):
        raise ConfigurationError(
            f'model_name: "{repo}" is gated. Accept its terms at https://huggingface.co/{repo}, and set '
            "HF_TOKEN to a token of that account (on Dataflow, use hf_token_secret)."
        ) from None
    if isinstance(error, RevisionNotFoundError):
        raise ConfigurationError(f'revision: "{repo}" has no branch, tag or commit "{revision}".') from None
    if (status := error.response.status_code) in (401, 403, 404):
        raise ConfigurationError(
            f'model_name: "{repo}" is not a folder here, and the Hugging Face Hub has no such model or '
            f"denies access (HTTP {status}). Check the spelling; a private model needs a valid HF_TOKEN."
        ) from None


def _checksum(object_id: str) -> str | None:
    """SHA-256 for a large file, else Git's blob id. None if the Hub masks it, as for a gated model."""
    if re.fullmatch(r"[0-9a-f]{64}", object_id):
        return f"sha256:{object_id}"
    return f"git:{object_id}" if _COMMIT.fullmatch(object_id) else None


def _standard_cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / "--".join(["models", *repo.split("/")])


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
