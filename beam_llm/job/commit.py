"""The end of a job: the gate, the commit and the report. It is in the graph: the launcher may be gone."""

import dataclasses
import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from beam_llm.connectors.base import Sink, Staged, Write
from beam_llm.core import progress, storage
from beam_llm.core.errors import BeamLLMError, ConfigurationError, JobError
from beam_llm.inference.checkpoint import Checkpoint
from beam_llm.job.charts import Charts
from beam_llm.job.report import report_file
from beam_llm.job.resume import RunRecord, forget_run
from beam_llm.job.tally import Tally


@dataclasses.dataclass(frozen=True)
class CommitContext:
    """What the last step needs to judge, commit and report."""

    sink: Sink
    write: Write
    checkpoint: Checkpoint
    keeps_checkpoint: bool
    record: RunRecord
    max_error_rate: float | None
    guards_rows: bool
    """Whether the destination has rows that an empty input must not replace."""
    is_committed: bool
    """Whether an earlier launch made this run's commit, so that there is nothing left to do."""
    report_paths: tuple[str, ...]
    """The one that the run's handle reads, then the user's."""
    facts: dict[str, Any]
    """The part of the report that is known at launch."""
    monitor: progress.Monitor
    settings: str
    """A digest of what shapes the output besides the input and the requests."""
    trial_marker: str | None
    is_awaited: bool
    """If so, the run's record stays until whoever waits has seen the job succeed."""
    order_files: tuple[str, ...] = ()
    """Where the checkpoint keeps the order of `field_columns`."""


def finish(context: CommitContext, tally: Tally, staged: Sequence[Staged]) -> None:
    with context.monitor.commit_lock():
        context.monitor.raise_if_cancelled()
        context.monitor.set_status("Committing")
        try:
            _gate(context, tally, sum(part.rows for part in staged) + tally.counts["rows_unwritten"])
        except BeamLLMError as error:
            fail(context, error, _summary(context, tally), tally.charts)
            raise
        record = dataclasses.replace(context.record, input_digest=str(tally.content_read))
        record.save()
        context.sink.commit(staged, context.write)
        _conclude(context, record, tally)


def _summary(context: CommitContext, tally: Tally) -> dict[str, Any]:
    summary, counts = tally.summary(), tally.counts
    if not (merge := context.write.merge):
        return summary
    why = "the output has no error for them" if merge.only_errors else "they are unchanged"
    notes = {
        "rows_unchanged": f"rows that were not sent, since {why}",
        "answers_kept": "old answers that were kept, since their rows failed this time",
        "errors_unmatched": "error rows that were not retried, since the input does not have them",
    }
    summary["notes"] = [
        *summary["notes"],
        *(f"{text}: {counts[n]:,}" for n, text in notes.items() if counts[n]),
    ]
    return {**summary, "unchanged_rows": counts["rows_unchanged"], "kept_answers": counts["answers_kept"]}


def finish_committed(context: CommitContext) -> None:
    """Ends a run whose commit an earlier launch made."""
    with context.monitor.commit_lock():
        note = f'run "{context.write.token}" had already committed, so nothing was read or written'
        _conclude(context, context.record, Tally(notes={note}))


def _conclude(context: CommitContext, record: RunRecord, tally: Tally) -> None:
    """In this order, a rerun after a crash at any point neither adds rows nor pays for them again."""
    _clean_up(_note_commit, context, record)
    for attempt in record.attempts:
        _clean_up(context.sink.clean_up, dataclasses.replace(context.write, attempt=attempt))
    if not context.keeps_checkpoint:
        _clean_up(_remove_checkpoint, context, record)
    try:
        write_report(context, "DONE", _summary(context, tally), tally.charts)
    except Exception as error:  # Each file system has errors of its own.
        raise JobError(
            f"The rows were committed, but {context.report_paths[0]} cannot be written ({error}). "
            "Fix that and run the same command again, which adds nothing."
        ) from error
    if not context.is_awaited:
        forget_run(record.path, context.write.token)


def _remove_checkpoint(context: CommitContext, record: RunRecord) -> None:
    context.checkpoint.remove(record.attempts)
    # Another job's answers may need them.
    if context.order_files and not storage.has_files(context.checkpoint.answers):
        storage.remove(*context.order_files)


def _note_commit(context: CommitContext, record: RunRecord) -> None:
    version = context.sink.version()
    committed = {"token": context.write.token, "settings": context.settings, "output": version}
    dataclasses.replace(record, committed=committed).save()
    if context.trial_marker and not context.is_committed:
        storage.write(context.trial_marker, version.encode())


def fail(
    context: CommitContext,
    error: BaseException | None,
    summary: dict[str, Any] | None = None,
    charts: Charts | None = None,
) -> None:
    """Reports a failure, or with no `error` a cancellation, and removes what was staged."""
    _clean_up(context.sink.clean_up, context.write)
    details = dict(summary or {})
    if error:
        details["error"] = _describe(error, context)
        details["error_kind"] = "configuration" if isinstance(error, ConfigurationError) else "job"
    write_report(context, "FAILED" if error else "CANCELLED", details, charts)


def write_report(
    context: CommitContext, status: str, details: dict[str, Any], charts: Charts | None = None
) -> None:
    facts = dict(context.facts)
    started = facts.pop("started")
    report = {"status": status, **facts, **details, "seconds": round(time.time() - started, 1)}
    own, *users = context.report_paths
    for path in users:
        try:
            storage.write(path, report_file(path, report, charts, started), private=False)
        except Exception as error:  # That must not hide how the job ended.
            progress.warn(f"Could not write the report {path} ({error})")
    storage.write(own, report_file(own, report))


def overwrite_refused(sink: Sink, new: str) -> ConfigurationError:
    return ConfigurationError(
        f"{sink.name} has rows, and this run would replace them with {new}. "
        'Say which you mean: table_operation="overwrite" or "append".'
    )


def _describe(error: BaseException, context: CommitContext) -> str:
    if isinstance(error, BeamLLMError):
        return str(error)
    if (full := os.strerror(errno.ENOSPC)) in str(error):  # Beam passes a worker's error on as text.
        return (
            f"{full} for the output {context.sink.name}, so nothing was committed. "
            "Free some space and run the job again: finished answers are kept."
        )
    return f"{type(error).__name__}: {error}"


def _gate(context: CommitContext, tally: Tally, rows_staged: int) -> None:
    rows_read = tally.ids_read.rows
    if rows_staged != rows_read:
        raise JobError(
            f"{rows_read:,} rows were read but {rows_staged:,} were staged, so nothing was committed. "
            "The runner lost or repeated rows. Run the job again: finished answers are kept."
        )
    if tally.ids_answered != tally.ids_read:
        raise JobError(
            f"{rows_read:,} rows were staged, but not the ones that were read, so nothing was committed. "
            "The runner lost some rows and repeated others. Run the job again: finished answers are kept."
        )
    if tally.too_many_errors(context.max_error_rate):
        raise JobError(
            f"{tally.describe_errors()}\n"
            "Fix that, or raise max_error_rate to keep them as error rows. Finished answers are kept."
        )
    if not rows_read and context.guards_rows:
        raise overwrite_refused(context.sink, "none, because the input is empty")


def _clean_up(action: Callable[..., None], *arguments: Any) -> None:
    """Clean-up errors only warn."""
    try:
        action(*arguments)
    except Exception as error:
        progress.warn(f"Could not clean up after the job ({error})")
