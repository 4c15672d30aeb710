import re
from pathlib import Path

import pytest
from apache_beam.io.filesystems import FileSystems

import beam_llm
from beam_llm.core import beam_internals
from tests.support.jobs import run_job


def test_a_beam_that_lacks_a_private_member_is_refused_at_launch(server, tmp_path, monkeypatch):
    monkeypatch.delattr(FileSystems, "_pipeline_options")
    beam_internals.check_beam.cache_clear()

    with pytest.raises(
        beam_llm.ConfigurationError, match=r"lacks FileSystems._pipeline_options.*apache-beam=="
    ):
        run_job([{"prompt": "a"}], tmp_path / "out.jsonl", endpoint=server.url)
    assert server.requests == []


def test_no_other_module_imports_beams_internals():
    files = Path(beam_llm.__file__).parent.rglob("*.py")
    private = re.compile(r"apache_beam\S*\.internal\b|from apache_beam\S* import .*\b_\w")

    assert [file.name for file in files if private.search(file.read_text())] == ["beam_internals.py"]
