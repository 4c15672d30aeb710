"""From a stored file to text: compression, encodings and line ends."""

import codecs
import contextlib
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError

BLOCK_BYTES = 1 << 20

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": 'Parquet. Give input_format="parquet"',
    b"%PDF-": "a PDF. Extract its text first",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it, or use gzip",
    b"\xfd7zXZ\x00": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it, or use gzip",
}
# What other code pages look like when read as Windows-1252: whole words of accents, or signs in words.
_NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[a-z][ŽŠŸŒ]|[A-Za-z][ƒˆ‡‰‚„†¤¥¦¨¯¸³¹±¼¾¿£][a-z]|[ƒ‚][^\s\d][ƒ‚]")

# Bytes that the encoding lacks become a surrogate, which then fails as UTF-8 in its own row alone.
codecs.register_error("beam_llm.mark", lambda error: ("\udfff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class Text:
    """A file's contents, in bytes in which ASCII stands for itself and lines end in a line feed."""

    head: bytes
    """The first block."""
    blocks: Iterator[bytes]
    """Every block, the first included."""
    verbatim: bool
    """Whether these are the stored bytes, so that a worker can seek to any of them."""
    western: bool
    """Whether a row that is not UTF-8 may be taken for Windows-1252."""


def check_encoding(encoding: str) -> str:
    """Python's own name for the encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ConfigurationError(
            f'encoding "{encoding}" is unknown. Use a name such as utf-8, utf-16, cp1252 or shift_jis.'
        ) from None


@contextlib.contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[Text]:
    """Opens a text file. A byte-order mark outranks `encoding`; without either, the first block tells."""
    with storage.open(path, read_ahead=4 << 20) as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        head, blocks = _peek(_blocks(gzip.GzipFile(fileobj=stream, mode="rb") if zipped else stream, path))
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise ConfigurationError(f"{path} is not text but {what}.")
        marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        encoding = marked or encoding or _wide_encoding(head)
        western = encoding is None and _may_be_western(head, path)
        recoded = encoding not in (None, "utf-8")
        if encoding and recoded:
            head, blocks = _peek(_as_utf8(blocks, encoding, path))
        if old_mac := _ends_lines_with_cr(head):
            head, blocks = _peek(block.replace(b"\r", b"\n") for block in blocks)
        yield Text(head, blocks, verbatim=not (zipped or recoded or old_mac), western=western)


def decode(data: bytes, western: bool) -> str:
    """One row's text. Raises `ValueError` rather than guess wrongly."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        if western and (text := _as_western(data)) is not None:
            return text
        raise ValueError("has bytes that are not valid in the file's encoding (see `encoding`)") from None


def _blocks(stream: BinaryIO | gzip.GzipFile, path: str) -> Iterator[bytes]:
    try:
        while block := stream.read(BLOCK_BYTES):
            yield block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ConfigurationError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from None


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = next(blocks, b"")
    return head, itertools.chain([head], blocks)


def _as_utf8(blocks: Iterator[bytes], encoding: str, path: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, encoding, "beam_llm.mark"):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise ConfigurationError(f"{path} is not in {encoding} ({error}). Correct `encoding`.") from None


def _ends_lines_with_cr(head: bytes) -> bool:
    """Whether lines end as on classic Mac OS. A spreadsheet there keeps line feeds inside quotes."""
    return b"\r" in head[:-1] and b"\r\n" not in head and b"\n" not in b"".join(head.split(b'"')[::2])


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 without a mark, known by the zero in every other byte of ASCII."""
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > min(len(head), 4096) / 8 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _may_be_western(head: bytes, path: str) -> bool:
    """False if the file shows itself to be UTF-8, in which case a stray byte is damage."""
    # The block may end in the middle of a character.
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    if text.isascii():
        return True
    invalid = len(text) - len(text.encode(errors="ignore").decode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if valid >= invalid:
        return False
    if _as_western(head) is None:
        raise ConfigurationError(
            f"{path} is not UTF-8, and does not look like Windows-1252. "
            "Give `encoding`, such as cp1250, cp1251, cp1252, mac_roman, shift_jis or gbk."
        )
    return True


def _as_western(data: bytes) -> str | None:
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        return None
    return None if _NOT_WESTERN.search(text) else text
