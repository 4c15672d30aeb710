"""A row's images.

A request holds only each image's digest, which so is in its fingerprint and its place in the order. The
image itself takes that place just before the request is sent.
"""

import base64
import functools
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import PIL.Image

from beam_llm.batching.prompts import sort_key
from beam_llm.core.errors import ConfigurationError, RowError
from beam_llm.core.hashing import digest
from beam_llm.core.options import PromptOptions
from beam_llm.core.request import encode
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import ROUTES, Call
from beam_llm.models import ResolvedModel
from beam_llm.tasks.image_sources import MAX_BYTES, READERS, ImageSources, refusal
from beam_llm.tasks.values import is_null

MAX_PIXELS = 64_000_000
MAX_IMAGES_A_ROW = 64
MAX_BYTES_A_ROW = 64 << 20

Source = bytes | str
"""An image's content, or its path or URL."""
Messages = list[dict[str, Any]]

# Pillow reads others too, some by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# A data URL's start, or that of a JPEG, PNG, GIF or WebP file in base64, as JSON and CSV files hold bytes.
_INLINE = re.compile(r"(?i:data:[^,]*;base64,)|(?=/9j/|iVBORw0KGg|R0lGOD|UklGR)(?!.*\.)")
# Inside JSON text the quotes would be escaped, so no text can pass for one.
_PLACEHOLDER = re.compile(rb'("url":"image:[0-9a-f]{32}")')
_SIGNS_OF_VISION = re.compile(r"vision|visual|image|img|processor_config")


@dataclass(frozen=True)
class ImagePart:
    """Stands in a message's content for an image that is not read yet."""

    source: Source
    detail: Any = None


class Image(NamedTuple):
    """An image that has been checked."""

    source: Source
    media_type: str
    size: int
    digest: str


@dataclass(frozen=True)
class Images:
    columns: tuple[str, ...]
    sources: ImageSources
    checks_messages: bool
    """Whether the images in `messages_column` are treated as those of `columns` are."""

    @classmethod
    def of(cls, options: PromptOptions) -> Self:
        """Raises `ConfigurationError`."""
        checks_messages = bool(options.messages_column) and options.image_hosts is not None
        if not (options.image_columns or checks_messages):
            because = "without image_hosts" if options.messages_column else "without image_columns"
            options.refuse("image_root", "image_hosts", because=because)
        sources = ImageSources.of(options.image_root, options.image_hosts)
        return cls(options.image_columns or (), sources, checks_messages)

    def add_parts(self, messages: Messages, row: Mapping[str, Any]) -> Messages:
        """With an `ImagePart` for each image. Those of the columns start the first user message."""
        if self.checks_messages:
            messages = list(map(_with_checked_content, messages))
        if self.columns:
            parts = [ImagePart(source) for name in self.columns for source in _sources(row.get(name), name)]
            if not parts:
                raise RowError("invalid_input", f"the row has no image in {', '.join(self.columns)}.")
            if (first := next((each for each in messages if each["role"] == "user"), None)) is None:
                raise RowError("invalid_input", "the conversation has no user message to hold the images.")
            content = first.get("content") or []
            content = [{"type": "text", "text": content}] if isinstance(content, str) else content
            first["content"] = [*parts, *(content if isinstance(content, list | tuple) else [content])]
        if (count := len(list(_parts(messages)))) > MAX_IMAGES_A_ROW:
            raise RowError("invalid_input", f"the row has {count} images. The limit is {MAX_IMAGES_A_ROW}.")
        return messages

    def inspect(self, prompts: Iterable[Messages]) -> dict[Source, Image | RowError]:
        """Reads each distinct image of the prompts once, and keeps none that has a path or a URL."""
        sources = list(dict.fromkeys(part.source for prompt in prompts for part in _parts(prompt)))
        with ThreadPoolExecutor(READERS) as pool:
            return dict(zip(sources, pool.map(self._inspect, sources), strict=True))

    def with_digests(
        self, messages: Messages, inspected: Mapping[Source, Image | RowError]
    ) -> tuple[Messages, list[Image]]:
        """The messages as a request holds them, and the images that `load` needs. Raises `RowError`."""
        images: list[Image] = []

        def placeholder(part: ImagePart) -> dict[str, Any]:
            if isinstance(image := inspected.get(part.source) or self._inspect(part.source), RowError):
                raise RowError(image.code, image.message)
            images.append(image)
            detail = {"detail": part.detail} if part.detail else {}
            return {"type": "image_url", "image_url": {"url": f"image:{image.digest}", **detail}}

        messages = _replace_parts(messages, placeholder)
        if sum(image.size for image in images) > MAX_BYTES_A_ROW:
            raise RowError(
                "invalid_input", f"the images are over {MAX_BYTES_A_ROW >> 20} MiB, the limit for a row."
            )
        return messages, images

    def with_names(self, messages: Messages) -> Messages:
        """A short text for each image, for counting tokens. Reads nothing."""

        def name(part: ImagePart) -> dict[str, Any]:
            data = part.source if isinstance(part.source, bytes) else ascii(part.source).encode()
            return {"type": "text", "text": f"<image {digest(data).hex()[:8]}>"}

        return _replace_parts(messages, name)

    def sort_key(self, text: bytes) -> bytes:
        """Each image has a hash of its own, so that the text after it cannot part the rows that share it."""
        return b"".join(map(sort_key, _PLACEHOLDER.split(text)))

    def load(self, images: Sequence[Image], body: bytes) -> bytes:
        """`body` with its images as data URLs, so that the server fetches nothing. Raises `RowError`."""
        urls = {}
        for image in images:
            data = self._read(image.source)
            if data is not image.source and digest(data).hex() != image.digest:
                raise refusal(image.source, "has changed since the job first read it. Run the job again.")
            urls[f'"url":"image:{image.digest}"'.encode()] = b'"url":"%b"' % _data_url(image.media_type, data)
        return _PLACEHOLDER.sub(lambda found: urls.get(found[0], found[0]), body)

    def check_model(self, model: ResolvedModel) -> None:
        """Refuses at launch a model that is plainly for text alone. `check_engine` finds the others."""
        described = json.dumps([model.config, [file.name for file in model.files]])
        if self.columns and not _SIGNS_OF_VISION.search(described):
            raise ConfigurationError(
                f"{model.name} takes no images: it has no vision settings and no image processor. "
                "Choose a vision model, or leave out image_columns."
            )

    def check_engine(self, engine: Engine) -> None:
        if self.columns:
            _try_an_image(engine)

    def _read(self, source: Source) -> bytes:
        return self.sources.read(source) if isinstance(source, str) else source

    def _inspect(self, source: Source) -> Image | RowError:
        """Only the header is parsed. The server decodes the rest, and refuses the row if that is broken."""
        try:
            data = self._read(source)
        except RowError as error:
            return error.with_traceback(None)
        if len(data) > MAX_BYTES:
            return refusal(source, f"is over {MAX_BYTES >> 20} MiB, the limit for an image.")
        too_large = refusal(source, f"has over {MAX_PIXELS:,} pixels, the limit for an image.")
        try:
            with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                kind, pixels = str(image.format).replace("MPO", "JPEG"), image.width * image.height
        except PIL.Image.DecompressionBombError:
            return too_large
        except Exception:  # Each format's parser has errors of its own.
            return refusal(source, f"is broken, or is none of {', '.join(_FORMATS)}.")
        if pixels > MAX_PIXELS:
            return too_large
        return Image(source, f"image/{kind.lower()}", len(data), digest(data).hex())


def _parts(messages: Messages) -> Iterator[ImagePart]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return (part for content in contents for part in content if isinstance(part, ImagePart))


def _replace_parts(messages: Messages, replace: Callable[[ImagePart], dict[str, Any]]) -> Messages:
    return [
        {**message, "content": [replace(part) if isinstance(part, ImagePart) else part for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]


def _sources(cell: Any, column: str) -> list[Source]:
    """The images in a cell, in order. Raises `RowError`."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):  # A file's name may start with a bracket too.
            cell = json.loads(cell)
    is_list = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
    return list(filter(None, (_source(item, column) for item in (cell if is_list else [cell]))))


def _source(value: Any, column: str) -> Source | None:
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # Hugging Face's struct.
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        text = str(value).strip()
        try:
            return base64.b64decode(text[inline.end() :]) if (inline := _INLINE.match(text)) else text
        except ValueError:
            raise RowError("invalid_input", f'"{column}" has an image that is not valid base64.') from None
    if is_null(value):
        return None
    raise RowError(
        "invalid_input",
        f'"{column}" holds {type(value).__name__}, not an image. Give a file\'s bytes, its path or its URL.',
    )


def _with_checked_content(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message.get("content"), str | None):
        return message
    parts = content if isinstance(content, list | tuple) else [content]
    return {**message, "content": list(map(_checked_part, parts))}


def _checked_part(part: Any) -> Any:
    """vLLM fetches from a part's `image_url`, `audio_url` or `video_url`, whatever its type says."""
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise RowError("invalid_input", f"a message's content holds {type(part).__name__}, not a part.")
    for key, value in part.items():
        if str(key).endswith("_url"):
            fields = value if isinstance(value, Mapping) else {"url": value}
            if key == "image_url" and (source := _source(fields.get("url"), key)):
                # The part's `uuid` goes too: vLLM would take it for the image that last had it.
                return ImagePart(source, fields.get("detail"))
            if not str(fields.get("url")).startswith("data:"):
                raise RowError("invalid_input", f"with image_hosts, a message's {key} must be a data URL.")
    return part


def _data_url(media_type: str, data: bytes) -> bytes:
    return b"data:%b;base64,%b" % (media_type.encode(), base64.b64encode(data))


@functools.lru_cache(maxsize=8)
def _try_an_image(engine: Engine) -> None:
    """Only a success is remembered."""
    PIL.Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
    image = {"type": "image_url", "image_url": {"url": _data_url("image/png", file.getvalue()).decode()}}
    message = {"role": "user", "content": [image, {"type": "text", "text": "Describe this."}]}
    body = encode({"messages": [message], "max_tokens": 1, "model": engine.spec.options.model_name})
    for reply in engine.send_to_each(Call(ROUTES["chat"], body)):
        if reply.error:
            cure = "Raise max_model_len" if reply.error.code == "prompt_too_long" else "Choose a vision model"
            raise ConfigurationError(f"The server refused a trial image ({reply.error.message}). {cure}.")
