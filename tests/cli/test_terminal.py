"""What reaches the terminal: each of our warnings once, and none of the data's control codes."""

import contextlib
import os
import pty
import subprocess

import pytest

from beam_llm.cli.main import main
from tests.release.models import write_model
from tests.support.jobs import COMMAND, flags, write_jsonl
from tests.support.stand_in import MODEL, error, prompt_text

CODES = "\x1b]0;title\x07\x1b[41mred\x9b2J\x08\u202e"
ESCAPED = r"\x1b]0;title\x07\x1b[41mred\x9b2J\x08\u202e"


@pytest.fixture
def job(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", ["a", "b"])
    return {"input": "in.jsonl", "output": "out.jsonl", "model": MODEL, "endpoint": server.url}


@pytest.fixture
def shown(capsys):
    def run(*words, status=0, **options):
        assert main([*words, *flags(**options)]) == status
        text = "".join(capsys.readouterr())
        assert text.replace("\n", "").isprintable(), ascii(text)
        return text

    return run


@pytest.mark.parametrize("name", ["run", "plan"])
def test_a_header_is_escaped(name, job, shown, tmp_path):
    (tmp_path / "in.csv").write_text(f'id,"{CODES}"\n1,2\n')

    assert ESCAPED in shown(name, status=2, **{**job, "input": "in.csv"})


def test_a_plan_escapes_rows_and_column_names(job, shown, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{CODES: f"{CODES} {number}"} for number in range(3)])
    model = write_model(tmp_path / "model")

    assert ESCAPED in shown("plan", input="in.jsonl", model=model, prompt_column=CODES)


@pytest.mark.parametrize(("max_error_rate", "status"), [(1, 0), (0, 1)])
def test_a_servers_message_is_escaped_by_run_and_status(job, shown, server, home, max_error_rate, status):
    server.intercept = lambda body, request: error(400, CODES) if prompt_text(body) == "b" else None

    assert ESCAPED in shown("run", status=status, **job, max_error_rate=max_error_rate)
    [run] = (home / "runs").iterdir()
    assert ESCAPED in shown("status", run.name, status=status)


def test_a_terminal_gets_our_codes_only(job, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [CODES])
    (tmp_path / "noisy.py").write_text("def echo(row, r):\n    print(row['prompt'])\n    return r.text\n")
    words = [COMMAND, "run", *flags(**job, output_formatter="noisy.py:echo", checkpoint_path=f"at-{CODES}")]
    ours, theirs = pty.openpty()
    seen, environment = b"", {**os.environ, "TERM": "xterm", "COLUMNS": "500"}
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Which is how a terminal ends.
            while data := os.read(ours, 4096):
                seen += data
    os.close(ours)

    assert process.returncode == 0
    assert seen.decode().count(ESCAPED) == 2
    assert b"\x1b[?25l" in seen
    assert b"\x1b]" not in seen and b"\x1b[41" not in seen


def test_a_warning_at_launch_is_printed_once(job, shown, server, monkeypatch):
    server.key = "very-secret"
    monkeypatch.setenv("OPENAI_API_KEY", server.key)

    assert shown("run", **job).count(f"warning: {server.url} asked for a key") == 1


def test_a_workers_warning_is_printed_once_by_each_command(job, shown, tmp_path, home):
    shown("run", **job, checkpoint_path="checkpoint")
    [first_run] = (home / "runs").iterdir()
    [file] = tmp_path.rglob("*.parquet")
    file.write_text("damaged")

    texts = [shown("run", **job, checkpoint_path="checkpoint")]
    [second_run] = set((home / "runs").iterdir()) - {first_run}
    texts.append(shown("status", second_run.name))

    assert [text.count("warning: Skipped the damaged checkpoint file") for text in texts] == [1, 1]


def test_other_libraries_warnings_stay_hidden(job, shown, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import logging\n"
        "def answer(row, r):\n"
        "    logging.getLogger('apache_beam').warning('theirs')\n"
        "    logging.getLogger('beam_llm.models').warning('ours')\n"
        "    return r.text\n"
    )

    lines = shown("run", **job, output_formatter="chatty.py:answer").splitlines()

    assert [line for line in lines if line.startswith("warning")] == ["warning: ours"]
