"""An append that the release began, and did not commit, is finished by running it again."""

import shutil

import pytest

from tests.release.run_cases import PROMPTS, UNANSWERED, UNFINISHED
from tests.release.support import FIXTURES, IN_PROCESS, column, frozen, restore


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_rerun_sends_only_the_missing_rows_and_appends_once(name, server, home, tmp_path):
    case = UNFINISHED[name]
    restore(f"unfinished/{name}/checkpoint", case.checkpoint(tmp_path, home))
    record = case.record(tmp_path, home)
    record.parent.mkdir(exist_ok=True)
    shutil.copy(FIXTURES / "unfinished" / name / "record.json", record)

    report = case.launch(tmp_path, server, **(IN_PROCESS if case.has_named_checkpoint else {})).get_result()

    assert server.row_prompts == UNANSWERED
    assert column(case.rows(tmp_path), "prompt") == [*PROMPTS, *UNANSWERED]
    assert report["reused_rows"] == len(PROMPTS)
    assert report["run_id"] == frozen(f"unfinished/{name}/record.json")["token"]
