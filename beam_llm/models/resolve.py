"""Tells what kind of model a name means. Each kind's client is imported only when it is needed."""

import dataclasses
import os
import re
from pathlib import Path

from beam_llm.core.catalog import catalog_name
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.options import ModelOptions
from beam_llm.models.base import ResolvedModel
from beam_llm.models.contents import inspect_model
from beam_llm.models.local import LocalFolder

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_VERSIONED = re.compile(r"(@[\w-]+|/\d+|/latest)$")


def resolve_model(options: ModelOptions) -> ResolvedModel:
    """Pins a model to files that cannot change, and checks that they are a model. Downloads no weights.

    A folder that exists wins over a Hugging Face id of the same spelling, as it does in vLLM.

    Raises:
        ConfigurationError: The model is missing, denied or incomplete, or an option does not apply to it.
        EngineError: Its source cannot be reached.
    """
    name = options.model_name
    in_catalog = catalog_name(_VERSIONED.sub("", name))
    if name.startswith("models:/") or (in_catalog and not os.path.exists(name)):
        options.refuse("revision", because="with a registry model, which takes model_version or model_alias")
        return _resolve_registered(options, in_catalog)
    options.refuse("model_version", "model_alias", because="with a model that is not in a registry")
    if _HUB_ID.fullmatch(name) and not os.path.exists(name):
        from beam_llm.models.hub import resolve_hub

        return resolve_hub(options)
    options.refuse("revision", "hf_token_secret", because="with a model that is not on the Hugging Face Hub")
    if "://" in name and not name.startswith("file://"):
        return _resolve_remote(name)
    return _resolve_local(options)


def _resolve_registered(options: ModelOptions, in_catalog: str | None) -> ResolvedModel:
    options.at_most_one("model_version", "model_alias")
    try:
        from beam_llm.models.registry import resolve_registered
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"model_name: a registry model needs MLflow ({error}). Install this package's extra `mlflow`."
        ) from None
    return resolve_registered(options, in_catalog)


def _resolve_remote(name: str) -> ResolvedModel:
    url = name.rstrip("/")
    if url.startswith("gs://"):
        from beam_llm.models.gcs import BucketFolder

        bucket = BucketFolder.at(url)
        return inspect_model(name, bucket, bucket.listing(), identity=url)
    if re.match(r"[^/]*//[^/]*@", url) or "?" in url:
        raise ConfigurationError("model_name: a URL must hold no credentials or query.")
    from beam_llm.models.filesystem import BeamFolder

    folder = BeamFolder(url)
    return inspect_model(name, folder, folder.listing(), identity=url)


def _resolve_local(options: ModelOptions) -> ResolvedModel:
    name = options.model_name
    path = Path(os.path.expanduser(name.removeprefix("file://")))
    if not os.path.isdir(path):
        fault = (
            "is a file. Name the folder that holds config.json" if os.path.exists(path) else "does not exist"
        )
        raise ConfigurationError(f'model_name: "{name}" {fault}.')
    options.refuse(
        "model_cache_dir", "download_workers", "download_timeout_secs", because="with a local folder"
    )
    source = LocalFolder(str(path.resolve()))
    model = inspect_model(name, source, source.listing(), identity=f"local:{source.path}")
    return dataclasses.replace(model, is_local=True)
