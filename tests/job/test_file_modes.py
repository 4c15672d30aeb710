"""What a job keeps is for its owner alone. What it publishes has the usual mode."""

import os

import pytest

from beam_llm.connectors.files import FileSink
from tests.support.jobs import run_job

ROWS = [{"prompt": "a"}]


@pytest.fixture(autouse=True)
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_checkpoint_is_private(server, tmp_path):
    root = tmp_path / "checkpoint"
    run_job(ROWS, tmp_path / "out.jsonl", endpoint=server.url, checkpoint_path=root)

    assert {(path.is_dir(), mode(path)) for path in [root, *root.rglob("*")]} == {
        (True, 0o700),
        (False, 0o600),
    }


@pytest.mark.parametrize("exists", [False, True])
def test_the_default_home_is_private(server, tmp_path, monkeypatch, exists):
    monkeypatch.delenv("BEAM_LLM_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    if exists:
        (cache / "beam-llm").mkdir(parents=True)
    run_job(ROWS, tmp_path / "out.jsonl", endpoint=server.url)

    assert (mode(cache), mode(cache / "beam-llm")) == (0o755, 0o700)


def test_a_home_that_the_user_made_keeps_its_mode_and_has_private_runs(server, tmp_path, home):
    home.chmod(0o755)
    run_job(ROWS, tmp_path / "out.jsonl", endpoint=server.url)

    assert [mode(path) for path in [home, home / "checkpoints", *home.glob("runs/*")]] == [
        0o755,
        0o700,
        0o700,
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out-*.parquet"])
def test_staged_rows_are_private_and_the_output_is_not(server, tmp_path, monkeypatch, name):
    folder, commit, staging = tmp_path / "new", FileSink.commit, []

    def watched(*arguments):
        staging.extend(map(mode, folder.glob(".*.staging-*")))
        commit(*arguments)

    monkeypatch.setattr(FileSink, "commit", watched)
    run_job(ROWS, folder / name, endpoint=server.url)

    assert staging == [0o700]
    assert [mode(path) for path in [folder, *folder.iterdir()]] == [0o755, 0o644]


@pytest.mark.parametrize("operation", ["overwrite", "append"])
def test_a_replaced_file_keeps_its_mode(server, tmp_path, operation):
    (output := tmp_path / "out.jsonl").write_text('{"old": 1}\n')
    output.chmod(0o640)
    run_job(ROWS, output, endpoint=server.url, table_operation=operation)

    assert mode(output) == 0o640
