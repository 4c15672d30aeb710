"""From a stored file to text: compression, encodings and line ends."""

import bz2
import codecs
import contextlib
import dataclasses
import functools
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import chardet
import pyarrow as pa

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError

HEAD_SIZE = 1 << 20
"""How much of a file's beginning tells its encoding and layout."""

_WESTERN_NOTE = "text that is not UTF-8 was read as Windows-1252. If that is wrong, give `encoding`"
_READ_AHEAD = 8 << 20
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d(1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "Zstandard": (rb"\x28\xb5\x2f\xfd", functools.partial(pa.CompressedInputStream, compression="zstd")),
}
# UTF-32's byte-order mark starts with UTF-16's, so it comes first.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_NOT_TEXT = {
    b"PK\x03\x04": 'a zip archive or an Excel workbook. Unpack it, or give input_format="excel"',
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as .xlsx or CSV",
    b"PAR1\x15": 'Parquet. Give input_format="parquet"',
    b"%PDF-": "a PDF. Extract its text first",
}
# What other code pages look like when read as Windows-1252: whole words of accents, or signs in words.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[a-z][ŽŠŸŒ]|[A-Za-z][ƒˆ‡‰‚„†¤¥¦¨¯¸³¹±¼¾¿£][a-z]|[ƒ‚][^\s\d][ƒ‚]")
# With a letter beside it, a typographic quotation mark passes for a character of two bytes.
_QUOTED = re.compile(rb"[\x93\xab]([^\x93\x94\xab\xbb]*+)[\x94\xbb]")
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
# Words that chardet is not shown. They have typographic punctuation and one sign, as in "°C", or one of the
# accents of French, Italian or Dutch that it tends to take for Czech or Turkish.
_PLAIN = rb"[A-Za-z\x85\x91-\x94\x96\x97\xa0]*+"
_NEUTRAL_WORD = re.compile(
    rb"%s[\x80-\xbf\xd7\xf7\xe0\xe2\xe8\xeb\xef\xf2]?%s|%s[\xec\xf9]" % (_PLAIN, _PLAIN, _PLAIN)
)
# Too short for chardet, a word of two kanji reads as signs and punctuation, which _NOT_WESTERN lets pass.
_JAPANESE_WORD = re.compile(rb"(?:[\x81-\x98].){2,}+", re.DOTALL)
# chardet often misjudges a word or two of Windows-1252, but seldom by these margins.
_MIN_CONFIDENCE = 0.02
_MIN_LEAD = 3


def _escape(error: Any) -> tuple[str, int]:
    """As `surrogateescape`, but for any byte, since UTF-16 can fail on one below 128."""
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


_ESCAPE = "beam_llm.escape"
codecs.register_error(_ESCAPE, _escape)


@dataclasses.dataclass(frozen=True)
class TextFile:
    """How to decode one file. Invalid bytes become surrogates, so that they fail their own row alone."""

    path: str
    compression: str | None
    encoding: str = "utf-8"
    has_cr_lines: bool = False
    may_be_western: bool = False
    """Whether a row that is not UTF-8 may be Windows-1252."""
    head_is_western: bool = False

    @property
    def is_seekable(self) -> bool:
        """Whether decoding can start at any line. Some encodings carry a state from line to line."""
        return not (self.compression or self.has_cr_lines or self.encoding.startswith(("iso2022", "hz")))

    @contextlib.contextmanager
    def open(self, offset: int = 0) -> Iterator[TextIO]:
        with _open_bytes(self.path, self.compression, offset, _READ_AHEAD) as stream:
            yield io.TextIOWrapper(stream, self.encoding, _ESCAPE, None if self.has_cr_lines else "\n")

    def count_line_ends(self, offset: int, size: int) -> int:
        with _open_bytes(self.path, None, offset, 0) as stream:
            return stream.read(size).decode(self.encoding, _ESCAPE).count("\n")

    def check(self, text: str, notes: set[str]) -> str:
        """One row's text, or else its reading as Windows-1252. Raises `ValueError` if that is doubtful."""
        if text.isascii() or _is_valid(text):
            return text
        guess = None
        if self.may_be_western:
            data = to_bytes(text)
            guess = None if self.head_is_western else _guess_other_encoding(data)
            if not guess and (western := _as_western(data)) is not None:
                notes.add(_WESTERN_NOTE)
                return western
        cure = f"`encoding` may be {guess}" if guess else "see `encoding`"
        raise ValueError(f"has bytes that are not valid in the file's encoding ({cure})")


def check_encoding(encoding: str) -> str:
    """Python's own name for the encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ConfigurationError(
            f'encoding "{encoding}" is unknown. Use a name such as utf-8, utf-16, cp1252 or shift_jis.'
        ) from None


def inspect_text(path: str, encoding: str | None) -> tuple[TextFile, str]:
    """How to decode a file, and its beginning. A byte-order mark outranks `encoding`."""
    with _open_bytes(path, None, 0, 0) as stream:
        data = stream.read(HEAD_SIZE)
    compression = next((name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, data)), None)
    if compression:
        with _open_bytes(path, compression, 0, HEAD_SIZE) as stream:
            data = stream.read(HEAD_SIZE)
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise ConfigurationError(f"{path} is not text but {what}.")
    marked = next((name for name in _MARKED if data.startswith("\ufeff".encode(name))), None)
    known = marked or encoding or _wide_encoding(data)
    try:
        head = codecs.getincrementaldecoder(known or "utf-8")(_ESCAPE).decode(data, len(data) < HEAD_SIZE)
    except UnicodeError as error:
        raise ConfigurationError(f"{path} is not in {known} ({error}). Correct `encoding`.") from None
    # As on classic Mac OS, where a spreadsheet keeps line feeds inside quotes.
    has_cr_lines = "\r" in head[:-1] and "\r\n" not in head and "\n" not in "".join(head.split('"')[::2])
    is_western = not known and _is_western(data, head, path)
    may_be_western = is_western or (not known and head.isascii())
    file = TextFile(path, compression, known or "utf-8", has_cr_lines, may_be_western, is_western)
    return file, head.replace("\r", "\n") if has_cr_lines else head


def to_bytes(text: str) -> bytes:
    """The text in UTF-8, with its invalid bytes as the file has them."""
    return text.encode(errors="surrogateescape")


@contextlib.contextmanager
def _open_bytes(path: str, compression: str | None, offset: int, read_ahead: int) -> Iterator[Any]:
    with storage.open(path, read_ahead) as stream:
        stream.seek(offset)
        try:
            yield _COMPRESSIONS[compression][1](stream) if compression else stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            # bz2 and Arrow raise a bare OSError. The disk's have a number, and the network's a subclass.
            is_storage = isinstance(error, OSError) and (
                error.errno or type(error) not in (OSError, gzip.BadGzipFile)
            )
            if is_storage or not compression:
                raise
            raise ConfigurationError(
                f"{path} is a damaged {compression} file ({error}). Fetch it again."
            ) from None


def _is_valid(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _wide_encoding(data: bytes) -> str | None:
    """UTF-16 without a mark, known by the zero in every other byte of ASCII."""
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 8 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _is_western(data: bytes, as_utf8: str, path: str) -> bool:
    """False if the file shows itself to be UTF-8, in which case a stray byte is damage."""
    if as_utf8.isascii():
        return False
    invalid = len(as_utf8) - len(as_utf8.encode(errors="ignore").decode())
    valid = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - invalid
    if valid >= invalid:
        return False
    guess = _guess_other_encoding(data)
    if guess or _as_western(data) is None:
        raise ConfigurationError(
            f"{path} is not UTF-8, and looks {f'more like {guess} than' if guess else 'unlike'} "
            "Windows-1252. Give `encoding`, such as cp1250, cp1251, cp1252, cp932, gbk or mac_roman."
        )
    return True


def _as_western(data: bytes) -> str | None:
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _NOT_WESTERN.search(text) else text


def _guess_other_encoding(data: bytes) -> str | None:
    """An encoding that is far likelier than Windows-1252, for data that is not ASCII."""
    if all(word.isascii() or _JAPANESE_WORD.fullmatch(word) for word in _WORD.findall(data)):
        return "cp932"
    if _as_western(data) is not None:
        data = _QUOTED.sub(rb" \1 ", data)
    words = b" ".join(w for w in dict.fromkeys(_WORD.findall(data)) if not _NEUTRAL_WORD.fullmatch(w))
    guesses = chardet.detect_all(
        words, ignore_threshold=True, prefer_superset=True, encoding_era=chardet.EncodingEra.MODERN_WEB
    )
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses if guess["encoding"]}
    as_western = words.decode("cp1252", "replace")
    western = max((s for name, s in scores.items() if words.decode(name, "replace") == as_western), default=0)
    return next((name for name, s in scores.items() if s > max(_MIN_CONFIDENCE, _MIN_LEAD * western)), None)
