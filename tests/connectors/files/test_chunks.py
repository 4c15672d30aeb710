import pytest

from beam_llm.connectors.files import FileSource
from tests.connectors.files.helpers import chunked_blocks, skipped_in


@pytest.mark.parametrize("end", ["", "\n", "\n1,a"])
def test_a_split_file_counts_its_title_once_however_it_ends(tmp_path, end):
    (path := tmp_path / "in.csv").write_text(f"Tickets\nid,prompt{end}")

    assert skipped_in(chunked_blocks(FileSource(str(path), wanted=["prompt"]), 4)) == {"title": 1}
