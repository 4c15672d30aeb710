"""Copies a model into a bucket, so that a fleet of workers does not meet the Hub's rate limit."""

import math
import threading

from beam_llm.core.errors import ConfigurationError, EngineError
from beam_llm.core.options import ModelOptions
from beam_llm.models.base import ModelFile, OnProgress, ResolvedModel
from beam_llm.models.cache import fetch_model
from beam_llm.models.checksums import checksum_of
from beam_llm.models.contents import ADAPTER_CONFIG, CONFIG, is_model_file
from beam_llm.models.resolve import resolve_model
from beam_llm.models.transfer import run_each

# Each upload holds a few copies of a chunk, so this bounds the memory.
_MAX_UPLOADS = 4


def stage_model(
    options: ModelOptions, destination: str, on_progress: OnProgress | None = None
) -> ResolvedModel:
    """Copies the files that vLLM needs to a `gs://` folder, by way of this machine's cache.

    The config goes last, once the rest is verified, so a half-staged folder is not a model.
    Staging again sends only what is missing. A folder that holds another model is refused, since
    running jobs may be reading it.

    Args:
        options: The model or adapter to copy, of any kind.
        destination: The folder to copy it to.
        on_progress: Called with the bytes done and the bytes in all, over the download and the upload.

    Returns:
        The staged model.
    """
    from beam_llm.models.gcs import BucketFolder

    bucket = BucketFolder.at(destination)
    model = resolve_model(options)
    names, config = {file.name for file in model.files}, ADAPTER_CONFIG if model.is_adapter else CONFIG
    present = {f.name: f.checksum for f in bucket.listing() if f.name in names or is_model_file(f.name)}
    if foreign := sorted(present.keys() - names):
        raise _occupied(destination, foreign[0])

    fetched = 0 if model.is_local else model.size_bytes

    def report(done: int) -> None:
        if on_progress:
            on_progress(done, fetched + model.size_bytes)

    folder = fetch_model(model, options, on_progress=lambda done, _: report(min(done, fetched)))
    checksums = {file.name: checksum_of(folder / file.name, "crc32c") for file in model.files}
    missing = [file for file in model.files if present.get(file.name) != checksums[file.name]]
    if config in present and (changed := [file.name for file in missing if file.name in present]):
        raise _occupied(destination, changed[0])

    sent = {file.name: 0 if file in missing else file.size for file in model.files}
    stopped = threading.Event()

    def upload(file: ModelFile) -> None:
        def advance(count: int) -> None:
            if stopped.is_set():
                raise EngineError(f"the upload of {file.name} was cancelled")
            sent[file.name] += count

        bucket.upload(folder / file.name, file.name, advance)

    def report_sent() -> None:
        report(fetched + sum(sent.values()))

    workers = min(options.download_workers, _MAX_UPLOADS)
    try:
        for files in ([f for f in missing if f.name != config], [f for f in missing if f.name == config]):
            list(run_each(upload, files, workers, math.inf, report_sent))
            stored = {file.name: file.checksum for file in bucket.listing()}
            if wrong := [file.name for file in files if stored.get(file.name) != checksums[file.name]]:
                raise EngineError(f"{bucket}/{wrong[0]} does not match what was sent. Stage the model again.")
    finally:
        stopped.set()
    report_sent()
    return resolve_model(ModelOptions.parse(model_name=destination))


def _occupied(destination: str, name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{destination} holds another model's files, such as {name}. Choose another folder, or empty it."
    )
