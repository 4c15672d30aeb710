"""Models in an MLflow registry or in Unity Catalog, pinned to a version."""

import dataclasses
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
import yaml
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository

from beam_llm.core import catalog
from beam_llm.core.errors import BeamLLMError, ConfigurationError, EngineError, did_you_mean
from beam_llm.core.options import ModelOptions
from beam_llm.models.base import ModelFile, ModelStore, ResolvedModel, describe_error
from beam_llm.models.contents import CONFIG, inspect_model, is_safe_name
from beam_llm.models.local import LocalFolder
from beam_llm.models.mlmodel import to_jinja, to_json_schema
from beam_llm.models.transfer import read_small

_DEFAULT_ALIAS = "production"
_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>\d+|latest)|@(?P<alias>[^/@]+))?/?")
_DATABASE_URI = re.compile(r"(sqlite|postgresql|mysql|mssql)\b")
_TRACKING_LOCK = threading.Lock()


@dataclass(frozen=True)
class Artifacts(ModelStore):
    """Files that only MLflow's client can reach. Credentials come from the reader's environment."""

    uri: str
    registry_uri: str | None
    is_in_catalog: bool = False

    def needs_local_login(self) -> bool:
        return self.is_in_catalog

    def listing(self, version: str, path: str | None = None) -> Iterator[ModelFile]:
        for item in self.repository().list_artifacts(path):
            if not is_safe_name(item.path):
                continue
            if item.is_dir:
                yield from self.listing(version, item.path)
            else:
                yield ModelFile(item.path, item.file_size or 0, item.path, version=version)

    def save(self, file: ModelFile, path: Path, connections: int = 1) -> None:
        # A folder of its own, since an artifact may have the same name as `path`.
        folder = path.with_suffix(".artifacts")
        folder.mkdir(exist_ok=True)
        # MLflow would draw a bar for each file, over our own. It has no argument for this.
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        with _refusals(f"cannot read {file.location} from the registry"):
            os.replace(self.repository().download_artifacts(file.location, str(folder)), path)

    def repository(self) -> ArtifactRepository:
        with _without_tracking() if self.is_in_catalog else nullcontext():
            return get_artifact_repository(self.uri, registry_uri=self.registry_uri)


def resolve_registered(options: ModelOptions, in_catalog: str | None) -> ResolvedModel:
    """`in_catalog` is the three-part name, if the model was given as one and not as `models:/name`."""
    name, version, alias = _parse(options, in_catalog)
    if in_catalog:
        registry_uri, version = _find_in_catalog(name, version, alias)
    else:
        registry_uri = None
        _require_registry()
    try:
        with _refusals(f'cannot open "{options.model_name}"'):
            found = _find_version(name, version, alias or _DEFAULT_ALIAS, registry_uri)
            source, listing = _open(found, registry_uri)
    except BeamLLMError:
        raise
    except Exception as error:  # MLflow lets the errors of its databases and stores through.
        raise EngineError(f'could not look up "{name}" in the registry ({describe_error(error)})') from None
    stored = _read_mlmodel(source, listing)
    flavor = (stored.get("flavors") or {}).get("transformers") or {}
    if adapter := flavor.get("peft_adaptor"):  # The rest of the flavor describes its base model.
        flavor = {"model_binary": adapter}
    identity = f"mlflow:{found.name}/{found.version}"
    if "source_model_revision" in flavor:
        model = _resolve_reference(flavor, options)
        model = dataclasses.replace(model, identity=f"{identity}={model.identity}")
    else:
        options.refuse("hf_token_secret", because="with a registry model that holds its own weights")
        model = inspect_model(options.model_name, source, _flatten(listing, flavor), identity=identity)
    template = (stored.get("metadata") or {}).get("prompt_template")
    return dataclasses.replace(
        model,
        name=options.model_name,
        is_local=isinstance(model.source, LocalFolder),
        prompt_template=to_jinja(template) if template and isinstance(template, str) else None,
        output_schema=to_json_schema(stored.get("signature") or {}),
        offline_names=(),
    )


def _parse(options: ModelOptions, in_catalog: str | None) -> tuple[str, str | None, str | None]:
    uri = f"models:/{options.model_name.removeprefix(catalog.SCHEME)}" if in_catalog else options.model_name
    if not (match := _URI.fullmatch(uri)):
        raise ConfigurationError("model_name: expected models:/name, models:/name/3 or models:/name@alias.")
    if match["version"] or match["alias"]:
        options.refuse("model_version", "model_alias", because="when model_name has a version or an alias")
    version = match["version"] or options.model_version
    return (
        in_catalog or match["name"],
        str(version) if version else None,
        match["alias"] or options.model_alias,
    )


def _find_in_catalog(name: str, version: str | None, alias: str | None) -> tuple[str, str | None]:
    """The registry's URI and the version. MLflow has one client for Databricks and one for open source."""
    if (model := catalog.get("models", name)) is None:
        raise ConfigurationError(f'model_name: Unity Catalog at {catalog.host()} has no model "{name}".')
    if "metastore_id" in model:  # Only Databricks has metastores.
        return "databricks-uc", version
    if alias:
        raise ConfigurationError("model_alias: open-source Unity Catalog has no aliases. Give model_version.")
    # The first takes the host and the token from Databricks' variables, and fails without a token.
    return "uc:databricks-uc" if catalog.has_credentials() else f"uc:{catalog.host()}", version or "latest"


def _require_registry() -> None:
    """Left to itself, MLflow would create an empty registry in the working folder."""
    chosen = mlflow.is_tracking_uri_set() or mlflow.get_registry_uri() != mlflow.get_tracking_uri()
    if not (
        chosen or os.environ.get("MLFLOW_REGISTRY_URI") or any(map(os.path.exists, ["mlflow.db", "mlruns"]))
    ):
        raise ConfigurationError(
            "model_name: no registry is set. Set MLFLOW_TRACKING_URI, or for Unity Catalog "
            "MLFLOW_REGISTRY_URI=databricks-uc."
        )


def _find_version(name: str, version: str | None, alias: str, catalog_uri: str | None) -> ModelVersion:
    with _without_tracking() if catalog_uri else nullcontext():
        client = mlflow.MlflowClient(registry_uri=catalog_uri)
    if version == "latest":
        return client.get_model_version(name, _latest(client, name))
    if version:
        return client.get_model_version(name, version)
    aliases = client.get_registered_model(name).aliases
    try:
        return client.get_model_version_by_alias(name, alias)
    except MlflowException as error:
        if error.get_http_status_code() not in (400, 404):
            raise
        raise ConfigurationError(
            f'model_alias: "{name}" has no alias "{alias}".{did_you_mean(alias, aliases)} Give model_alias '
            f'or model_version, such as "latest". (aliases: {", ".join(sorted(aliases)) or "none"})'
        ) from None


def _latest(client: mlflow.MlflowClient, name: str) -> str:
    """Reads every page, since Unity Catalog cannot sort a search."""
    quoted = f'"{name}"' if "'" in name else f"'{name}'"
    page = client.search_model_versions(f"name={quoted}")
    numbers = [int(found.version) for found in page]
    while page.token:
        page = client.search_model_versions(f"name={quoted}", page_token=page.token)
        numbers += [int(found.version) for found in page]
    if not numbers:
        raise ConfigurationError(f'model_name: the registry has no version of "{name}".')
    return str(max(numbers))


def _open(version: ModelVersion, catalog_uri: str | None) -> tuple[ModelStore, list[ModelFile]]:
    """Reads the files where they are stored if it can, so that workers need no way to the registry."""
    uri = f"models:/{version.name}/{version.version}"
    repository = Artifacts(uri, catalog_uri, is_in_catalog=bool(catalog_uri)).repository()
    while isinstance(repository, ModelsArtifactRepository):
        repository = repository.repo
    if isinstance(repository, LocalArtifactRepository):
        folder = LocalFolder(os.path.realpath(repository.artifact_dir))
        return folder, folder.listing()
    if repository.artifact_uri.startswith("gs://"):
        from beam_llm.models.gcs import BucketFolder

        bucket = BucketFolder.at(repository.artifact_uri)
        return bucket, bucket.listing()
    registry_uri = catalog_uri or mlflow.get_registry_uri()
    shareable = _holds_no_secret(registry_uri) and not _DATABASE_URI.match(registry_uri)
    artifacts = Artifacts(
        repository.artifact_uri if _holds_no_secret(repository.artifact_uri) else uri,
        registry_uri if shareable else None,
        is_in_catalog=bool(catalog_uri),
    )
    # A version that is deleted and made again can have the same number, and other weights.
    return artifacts, list(artifacts.listing(str(version.creation_timestamp)))


def _holds_no_secret(uri: str) -> bool:
    return not set(uri) & {"@", "?"}


def _read_mlmodel(source: ModelStore, listing: Sequence[ModelFile]) -> dict[str, Any]:
    if not (file := next((file for file in listing if file.name == "MLmodel"), None)):
        return {}
    try:
        stored = yaml.safe_load(read_small(source, file))
    except yaml.YAMLError:
        stored = None
    if not isinstance(stored, dict):
        raise ConfigurationError("model_name: the registered model's MLmodel file is not a YAML mapping.")
    return stored


def _resolve_reference(flavor: Mapping[str, Any], options: ModelOptions) -> ResolvedModel:
    """A model logged with `save_pretrained=False` holds no weights, and names a commit on the Hub."""
    from beam_llm.models.hub import resolve_hub

    return resolve_hub(
        ModelOptions.parse(
            model_name=flavor["source_model_name"],
            revision=flavor["source_model_revision"],
            model_cache_dir=options.model_cache_dir,
            hf_token_secret=options.hf_token_secret,
        )
    )


def _flatten(listing: Sequence[ModelFile], flavor: Mapping[str, Any]) -> list[ModelFile]:
    """The files as one folder. MLflow keeps the weights and the tokenizer apart; vLLM wants them together."""
    configs = [file.name.removesuffix(CONFIG) for file in listing if file.name.rpartition("/")[2] == CONFIG]
    if flavor:
        # Later folders win: the tokenizer that was logged is the one that MLflow itself would load.
        folders = [
            "components/processor/",
            f"{flavor.get('model_binary', 'pipeline')}/",
            "components/tokenizer/",
        ]
    else:
        # The model is the folder that holds every config.json. Inner ones belong to its modules.
        outer = min(configs, key=len, default="")
        folders = [outer if all(config.startswith(outer) for config in configs) else ""]
    flat = {}
    for folder in folders:
        for file in listing:
            if file.name.startswith(folder):
                name = file.name.removeprefix(folder)
                flat[name] = dataclasses.replace(file, name=name)
    return list(flat.values())


@contextmanager
def _without_tracking() -> Iterator[None]:
    """With no tracking URI, each client that MLflow makes would create a database in the working folder."""
    with _TRACKING_LOCK, ExitStack() as stack:
        if not mlflow.is_tracking_uri_set():
            mlflow.set_tracking_uri("databricks")  # It is never called.
            stack.callback(mlflow.set_tracking_uri, None)  # type: ignore[arg-type]
        yield


@contextmanager
def _refusals(what: str) -> Iterator[None]:
    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() not in (400, 401, 403, 404):
            raise
        raise ConfigurationError(f"model_name: {what} ({describe_error(error)})") from None
