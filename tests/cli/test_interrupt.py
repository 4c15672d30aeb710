from beam_llm.cli import main as cli
from tests.support.jobs import flags, read_jsonl, write_jsonl
from tests.support.stand_in import MODEL


def test_an_interrupt_that_comes_too_late_does_not_advise_a_rerun(server, tmp_path, monkeypatch, capsys):
    watch = cli.watch

    def interrupted_at_the_end(*arguments, **more):
        watch(*arguments, **more)
        raise KeyboardInterrupt

    monkeypatch.setattr(cli, "watch", interrupted_at_the_end)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    ends = {"input": write_jsonl(tmp_path / "in.jsonl", ["a"]), "output": tmp_path / "out.jsonl"}
    assert cli.main(["run", *flags(**ends, model=MODEL, endpoint=server.url, table_operation="append")]) == 0

    shown = capsys.readouterr()
    assert ("Stopping." in shown.err, "again" in shown.err, "Done in" in shown.out) == (True, False, True)
    assert len(read_jsonl(ends["output"])) == 1
