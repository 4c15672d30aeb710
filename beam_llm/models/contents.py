"""Which of a folder's files vLLM needs, and whether they add up to a model or an adapter."""

import json
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.models.base import ModelFile, ModelStore, ResolvedModel, digest
from beam_llm.models.transfer import read_small

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_MODULES = "modules.json"
# Other modules, such as Normalize, have no files.
_MODULES_WITH_FILES = ("Pooling", "Dense")
_TEMPLATES = "additional_chat_templates"
# In vLLM's order of preference. It loads the first format that it finds, and no other.
_WEIGHT_INDEXES = {
    ".safetensors": "model.safetensors.index.json",
    ".bin": "pytorch_model.bin.index.json",
    ".pt": None,
}
_SUPPORT_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".yaml")
_SUPPORT_PREFIXES = ("tokenizer", "vocab", "LICENSE", "NOTICE")
_NOT_FOR_INFERENCE = (
    *("training_args.", "trainer_state.", "optimizer.", "scheduler.", "scaler.", "rng_state"),
    *("adapter_model.", "openvino_", "."),
)
_LFS_POINTER = b"version https://git-lfs"


def is_weights(file: ModelFile) -> bool:
    return _has_weights_suffix(file.name)


def is_model_file(name: str) -> bool:
    """Whether a file of this name could become part of the model in its folder."""
    return _is_support(name) or ("/" not in name and _has_weights_suffix(name))


def is_safe_name(name: str) -> bool:
    """Whether `name` stays inside the folder that it is joined to. An object's name can be any text."""
    return not set(name) & {"\\", "\0"} and not set(name.split("/")) & {"", ".", ".."}


def inspect_model(
    name: str,
    source: ModelStore,
    listing: Iterable[ModelFile],
    *,
    identity: str,
    pinned: bool = False,
    nearby: Sequence[Path] = (),
) -> ResolvedModel:
    """Picks the files to serve out of `listing`, and reads only the small ones that describe them.

    Args:
        name: The name that the user gave.
        source: Where the files are.
        listing: All of the source's files.
        identity: The model's place. Unless it is `pinned`, a digest of the files is added.
        pinned: Whether `identity` alone fixes the files' contents, as a commit does.
        nearby: Local folders that may hold the same files.
    """
    folder = _Folder(name, source, {file.name: file for file in listing if is_safe_name(file.name)}, nearby)
    if not folder.files:
        raise ConfigurationError(f'model_name: "{name}" is missing or empty.')
    modules = folder.modules()
    if is_adapter := folder.is_adapter():
        config, names = folder.json(ADAPTER_CONFIG), {ADAPTER_CONFIG, folder.adapter_weights()}
    elif CONFIG in folder.files:
        config = folder.json(CONFIG)
        # Without these vLLM only warns, and pools in its default way, which gives other vectors.
        in_modules = (name for name in folder.files if name.startswith(tuple(modules)) and "/." not in name)
        names = {*folder.weights(), *filter(_is_support, folder.files), *in_modules}
    else:
        raise ConfigurationError(
            f'model_name: "{name}" has no {CONFIG} or {ADAPTER_CONFIG}.{_hint_at_config(folder.files)}'
        )
    files = tuple(folder.files[name] for name in sorted(names))
    if not pinned:
        identity += "@" + digest([(file.name, file.size, file.checksum or file.version) for file in files])
    needed = [path for path, kind in modules.items() if kind in _MODULES_WITH_FILES]
    missing = tuple(path for path in needed if path + CONFIG not in folder.files)
    pooling = next((path for path in needed if modules[path] == "Pooling"), None)
    return ResolvedModel(
        name,
        identity,
        config,
        folder.chat_template(),
        source,
        files,
        is_adapter=is_adapter,
        pooling=None if pooling is None else {} if pooling in missing else folder.json(pooling + CONFIG),
        missing_modules=missing,
    )


def _has_weights_suffix(name: str) -> bool:
    return name.removesuffix(".index.json").endswith(tuple(_WEIGHT_INDEXES))


def _is_support(name: str) -> bool:
    if name.startswith(_NOT_FOR_INFERENCE) or name.endswith((".index.json", *_WEIGHT_INDEXES)):
        return False
    parent, _, base = name.rpartition("/")
    wanted = base.endswith(_SUPPORT_SUFFIXES) or base.startswith(_SUPPORT_PREFIXES)
    return wanted and parent in ("", _TEMPLATES)


def _hint_at_config(names: Iterable[str]) -> str:
    names = sorted(names)
    if inner := [
        posixpath.dirname(name) for name in names if name.endswith((f"/{CONFIG}", f"/{ADAPTER_CONFIG}"))
    ]:
        return f' Did you mean its folder "{inner[0]}"?'
    return f" If it was being staged, stage it again. (files: {_first_few(names)})"


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class _Folder:
    def __init__(
        self, name: str, source: ModelStore, files: Mapping[str, ModelFile], nearby: Sequence[Path]
    ) -> None:
        self.files = files
        self._name = name
        self._source = source
        self._nearby = nearby

    def json(self, name: str, expected: type = dict) -> Any:
        data = read_small(self._source, self.files[name], self._nearby)
        try:
            value = json.loads(data)
        except ValueError as error:
            raise self._error(f"has a {name} that is not JSON ({error})") from None
        if not isinstance(value, expected):
            raise self._error(f"has a {name} that is not a JSON {'object' if expected is dict else 'array'}")
        return value

    def modules(self) -> dict[str, str]:
        """The folders that a Sentence Transformers model lists, such as `1_Pooling/`, with their classes."""
        return {
            f"{posixpath.normpath(module['path'])}/": str(module.get("type")).rpartition(".")[2]
            for module in (self.json(_MODULES, list) if _MODULES in self.files else [])
            if isinstance(module, dict) and isinstance(module.get("path"), str)
        }

    def is_adapter(self) -> bool:
        """Trainers may leave the base's config beside an adapter, or an adapter beside a merged model."""
        is_model = CONFIG in self.files and any(map(_has_weights_suffix, self._top()))
        return ADAPTER_CONFIG in self.files and not is_model

    def adapter_weights(self) -> str:
        if not (name := next(filter(self.files.__contains__, ADAPTER_WEIGHTS), None)):
            raise self._error(f"is an adapter with no {ADAPTER_WEIGHTS[0]} or {ADAPTER_WEIGHTS[1]}")
        self._refuse_placeholders([name])
        return name

    def weights(self) -> list[str]:
        """The weights in the one format that vLLM will load, with their index if they have one."""
        top = self._top()
        missing: list[str] = []
        for suffix, index in _WEIGHT_INDEXES.items():
            names = [name for name in top if name.endswith(suffix)]
            # The index leaves out second copies, such as Mistral's consolidated.safetensors.
            if index is not None and index in self.files:
                shards = self._shards(index)
                absent = [shard for shard in shards if shard not in self.files]
                missing = missing or absent
                if absent and names:
                    break
                names = [] if absent else [*shards, index]
            if names:
                self._refuse_placeholders(name for name in names if name != index)
                return names
        if missing:
            raise self._error(f"lacks weights that its index names: {_first_few(missing)}")
        found = _first_few(sorted(self.files))
        raise self._error(f"has no weights that vLLM loads: *.safetensors, *.bin or *.pt (files: {found})")

    def chat_template(self) -> str | None:
        if file := self.files.get("chat_template.jinja"):
            return read_small(self._source, file, self._nearby).decode(errors="replace")
        for name in ("chat_template.json", "tokenizer_config.json"):
            if name in self.files and (template := self.json(name).get("chat_template")):
                if isinstance(template, list):  # Several, by name.
                    named = {each.get("name"): each.get("template") for each in template}
                    return named.get("default")
                return str(template)
        return None

    def _top(self) -> list[str]:
        return [name for name in self.files if "/" not in name and not name.startswith(_NOT_FOR_INFERENCE)]

    def _shards(self, index: str) -> list[str]:
        weight_map = self.json(index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise self._error(f"has no weight_map in its {index}")
        return sorted({str(shard) for shard in weight_map.values()})

    def _refuse_placeholders(self, names: Iterable[str]) -> None:
        for file in (self.files[name] for name in names):
            if file.size == 0:
                raise self._error(f"has an empty {file.name}")
            if file.size < 200 and read_small(self._source, file, self._nearby).startswith(_LFS_POINTER):
                raise self._error(f"has a Git LFS pointer in place of {file.name}: run `git lfs pull`")

    def _error(self, text: str) -> ConfigurationError:
        return ConfigurationError(f'model_name: "{self._name}" {text}.')
