"""Models on the Hugging Face Hub, pinned to a commit.

`snapshot_download` is not used: it verifies no checksum over HTTP, and has no deadline.
"""

import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_token, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.core.options import ModelOptions
from beam_llm.models.base import (
    BLOCK_BYTES,
    ModelFile,
    ResolvedModel,
    SlicedStore,
    Write,
    describe_error,
    without_secrets,
)
from beam_llm.models.cache import find_cached
from beam_llm.models.contents import CONFIG, inspect_model, is_safe_name
from beam_llm.models.secrets import read_token
from beam_llm.models.transfer import THREAD_NAME, launch_pauses

_LOG = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MIN_TIMEOUT_SECS = 30


def _hide_signatures(record: logging.LogRecord) -> bool:
    """httpx logs each URL, and a signed link to gated weights works for whoever reads the log."""
    if (record.threadName or "").startswith(THREAD_NAME):
        record.msg, record.args = without_secrets(record.getMessage()), None
    return True


logging.getLogger("httpx").addFilter(_hide_signatures)
logging.getLogger("httpx2").addFilter(_hide_signatures)


@dataclass(frozen=True)
class HubCommit(SlicedStore):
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
        except Exception as error:  # Only a refusal tells anything.
            return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        return False

    def on_disk(self, file: ModelFile) -> Iterator[Path]:
        home = _standard_cache(self.repo)
        yield home / "snapshots" / self.commit / file.location
        if file.checksum:  # Another commit may have brought the same file.
            yield home / "blobs" / file.checksum.partition(":")[2]

    def read(self, file: ModelFile, start: int, end: int, write: Write) -> None:
        if constants.HF_HUB_OFFLINE:
            raise ConfigurationError(f"{file.name} of {self.repo} is not cached, and HF_HUB_OFFLINE is set.")
        whole = (start, end) == (0, file.size)
        ranged = {} if whole else {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            hf_hub_url(self.repo, file.location, revision=self.commit, endpoint=_endpoint()),
            headers=build_hf_headers(token=_token(self.token_secret), library_name="beam-llm") | ranged,
            timeout=max(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MIN_TIMEOUT_SECS),
            # The library knows how long a rate limit lasts. The caller retries everything else.
            retry_on_exceptions=(),
            retry_on_status_codes=(429,),
        ) as response:
            try:
                hf_raise_for_status(response)
            except HfHubHTTPError as error:
                _raise_if_refused(error, self.repo, self.commit)
                raise
            # A mirror may ignore the range, and send the file from its start.
            position = start if response.status_code == 206 else 0
            for piece in response.iter_bytes():
                for offset in range(max(start - position, 0), min(len(piece), end - position), BLOCK_BYTES):
                    write(piece[offset : min(offset + BLOCK_BYTES, end - position)])
                position += len(piece)
                if position > end:
                    break


def resolve_hub(options: ModelOptions) -> ResolvedModel:
    """Asks the Hub what the revision means now, and falls back on what this machine has."""
    repo, revision = options.model_name, options.revision or "main"
    read_token.cache_clear()  # The secret may have a new version since the last job.
    if _COMMIT.fullmatch(revision) and (model := _from_own_cache(repo, revision, options)):
        return model
    if constants.HF_HUB_OFFLINE:
        if model := _from_either_cache(repo, revision, options):
            return model
        raise ConfigurationError(f"{_not_here(repo, revision)}, and HF_HUB_OFFLINE is set.")
    for pause in (0, *launch_pauses()):
        time.sleep(pause)
        try:
            commit, listing = _ask_hub(repo, revision, _token(options.hf_token_secret))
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
    raise EngineError(f"{_not_here(repo, revision)}, and the Hugging Face Hub cannot be reached ({cause}).")


def _not_here(repo: str, revision: str) -> str:
    return f'model_name: "{repo}" is not a folder, revision "{revision}" is not cached in full'


def _token(secret: str | None) -> str | None:
    return read_token(secret) if secret else None


def _ask_hub(repo: str, revision: str, token: str | None) -> tuple[str, list[ModelFile]]:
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
    return _from_own_cache(repo, revision, options) or _from_standard_cache(repo, revision, options)


def _from_own_cache(repo: str, revision: str, options: ModelOptions) -> ResolvedModel | None:
    if not (found := find_cached(f"hf:{repo}@{revision}", options)):
        return None
    identity, files, folder = found
    return _inspect(options, revision, identity.rpartition("@")[2], files, folder)


def _from_standard_cache(repo: str, revision: str, options: ModelOptions) -> ResolvedModel | None:
    home = _standard_cache(repo)
    ref = home / "refs" / revision
    commit = ref.read_text().strip() if is_safe_name(revision) and ref.is_file() else revision
    if not _COMMIT.fullmatch(commit):
        return None
    snapshot = home / "snapshots" / commit
    listing = []
    for path in filter(Path.is_file, snapshot.rglob("*")):
        name = path.relative_to(snapshot).as_posix()
        # A snapshot's files are links to blobs that are named by their checksums.
        checksum = _checksum(path.readlink().name) if path.is_symlink() else None
        listing.append(ModelFile(name, path.stat().st_size, name, checksum))
    try:
        return _inspect(options, revision, commit, listing)
    except (ConfigurationError, EngineError):  # That cache holds whichever files someone once asked for.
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
    """Large files are named by SHA-256, and others as Git names them. A gated model hides the former."""
    if re.fullmatch(r"[0-9a-f]{64}", object_id):
        return f"sha256:{object_id}"
    return f"git:{object_id}" if _COMMIT.fullmatch(object_id) else None


def _standard_cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).absolute() / "--".join(["models", *repo.split("/")])


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
