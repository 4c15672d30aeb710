import bz2
import gzip
import lzma

import pyarrow as pa
import pytest

from beam_llm.connectors.files import decoding
from beam_llm.core.errors import ConfigurationError
from tests.connectors.files.helpers import notes_in, outcomes, read, read_blocks, values

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
WESTERN = [
    *("naïve", "lunedì", "Tromsø", "20 °C", "5 µm", "£5–£10", "½ cup", "Acme™", "“Well…”—he said", "«Olé»"),
    *("Größe für Müller", "Não recebi a informação", "Þetta er góð þjónusta", "Hyvää päivää", "¿Qué pasó?"),
    *(
        "Où est ma commande\xa0? Très déçu, ça m’énerve.",
        "Blåbærsyltetøy",
        "Škoda",
        "cœur",
        "“café”",
        "Non può, però è così",
    ),
]
OTHERS = [
    ("cp932", "交換"),
    ("cp932", "送料"),
    ("cp1251", "Где заказ"),
    ("gbk", "发票"),
    ("euc_kr", "배송"),
    ("cp1250", "Zásilka přišla pozdě, děkuji"),
    ("cp1250", "Dziękuję za szybką dostawę"),
    ("cp1254", "Teşekkürler, siparişim hızlı geldi"),
    ("cp1257", "Ačiū už greitą pristatymą"),
]


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_are_read_to_their_last_part(tmp_path, suffix):
    contents = PACKERS[suffix](b'{"a": 1}\n') + PACKERS[suffix](b'{"a": 2}\n')
    assert values(read(tmp_path, f"in.jsonl.{suffix}", contents)) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize("head", [16, 1 << 20])
@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_that_was_cut_short_is_refused(tmp_path, monkeypatch, suffix, head):
    monkeypatch.setattr(decoding, "HEAD_SIZE", head)
    contents = PACKERS[suffix](b"first\n" * 9) + PACKERS[suffix](b"second\n" * 9)[:-6]
    with pytest.raises(ConfigurationError, match="is a damaged"):
        read(tmp_path, f"in.txt.{suffix}", contents)


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_and_the_report_says_so(tmp_path, text):
    [block] = read_blocks(tmp_path, "in.txt", text.encode("cp1252"))
    assert block.values() == [{"prompt": text}]
    assert "read as Windows-1252" in notes_in([block])


@pytest.mark.parametrize(("encoding", "text"), OTHERS)
def test_another_code_page_is_not_taken_for_windows_1252(tmp_path, monkeypatch, encoding, text):
    contents = f'{{"prompt": "Where is it?"}}\n{{"prompt": "{text}"}}\n'.encode(encoding)
    with pytest.raises(ConfigurationError, match=r"more like .* Give `encoding`"):
        read(tmp_path, "in.jsonl", contents)
    assert values(read(tmp_path, "in.jsonl", contents, encoding=encoding))[1] == {"prompt": text}
    monkeypatch.setattr(decoding, "HEAD_SIZE", 30)
    assert "`encoding` may be" in outcomes(read(tmp_path, "in.jsonl", contents))[1]


def test_invalid_utf_16_fails_its_own_row(tmp_path):
    contents = "a\nb\ud800\nc\n".encode("utf-16", "surrogatepass")
    first, second, third = outcomes(read(tmp_path, "in.txt", contents))
    assert (first, third) == ({"prompt": "a"}, {"prompt": "c"})
    assert second.startswith("line 2: the row has bytes that are not valid")
