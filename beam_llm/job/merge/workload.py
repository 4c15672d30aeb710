"""What a merge adds to a row's way: fingerprints before it is sent, and the choice of what to write after."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from beam_llm.connectors.merge import ANSWER_DIGITS, Answer, Merge, answer_digits
from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.core.hashing import content_hash, digest
from beam_llm.core.row import Row
from beam_llm.engine.wire import Reply
from beam_llm.inference.field_orders import field_orders, order_fields
from beam_llm.inference.workload import EncodedBlock, Workload
from beam_llm.tasks.base import EncodedRequest, Task
from beam_llm.tasks.generate import GenerateTask

NOT_SENT = RowError("invalid_output", "another writer removed the answer during the job. Run it again.")
"""Stands in for a request whose answer the output has. No error replaces a good answer, so that one stays."""

_MATCH = "\0match"  # The column in which a row carries its `Match`.
_ROW_DIGITS = 16
_OPTIONAL_SUFFIXES = ("_fingerprint", "_raw", "_reasoning", "_logprobs", "_probabilities", "_truncated")


class StoredAnswer(NamedTuple):
    is_good: bool = False
    fingerprint: str | None = None
    error: str | None = None
    is_current: bool = False
    """Whether it is kept without asking again."""


class Match(NamedTuple):
    """A row's relation to the output. Each tuple has an item for each task."""

    fingerprints: tuple[str, ...]
    limits: tuple[int, ...]
    stored: tuple[StoredAnswer, ...] = ()
    occurrence: int = 0
    """Without keys, the number in the id of the row to replace."""
    is_writable: bool = True
    """False if another input row has its key, and stands for both."""


def matches(rows: Block) -> list[Match]:
    return rows.column(_MATCH)


def with_matches(rows: Block, found: Sequence[Match]) -> Block:
    pairs = zip(rows.objects, found, strict=True)
    return dataclasses.replace(rows, objects=[{**(own or {}), _MATCH: match} for own, match in pairs])


def for_server(fingerprint: str, task: Task) -> str:
    """The fingerprint of an answer that the server's context cut off, which another server might not."""
    answer = digest(f"{answer_digits(fingerprint)} {task.engine.context_key}".encode())
    return answer.hex() + fingerprint[ANSWER_DIGITS:]


@dataclasses.dataclass(frozen=True)
class MergeWorkload(Workload):
    only_errors: bool = False
    writes_fingerprints: bool = True

    @functools.cached_property
    def merge(self) -> Merge:
        fields = list(map(self.fields, self.tasks))
        row_id = f"{fields[0][0].name}_row_id"
        taken = {field.name for own in fields for field in own}
        answers = []
        for answer, *others in fields:
            optional = [name for suffix in _OPTIONAL_SUFFIXES if (name := answer.name + suffix) not in taken]
            columns = (answer.name, *(field.name for field in others if field.name != row_id), *optional)
            answers.append(Answer(answer.name, columns))
        return Merge(self.pk_columns or (row_id,), tuple(answers), self.only_errors)

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        answers = self.merge.answers if self.writes_fingerprints else ()
        return pa.schema([*super().output_schema(schema), *((a.fingerprint, pa.string()) for a in answers)])

    def encode(self, rows: Block) -> EncodedBlock:
        block = super().encode(rows)
        # The order of `field_columns` is chosen anew for each night's input, which must not cost every row.
        requests = (
            Workload.encode(self._in_sorted_order, rows).requests if field_orders(self) else block.requests
        )
        whole = own = list(map(content_hash, rows.values()))
        if self.keep_columns is not None:
            own = list(map(content_hash, rows.select(self.keep_columns).values()))
        found = [
            Match(
                tuple(
                    f"{_answer_digest(task, request, content)}-{kept[:_ROW_DIGITS]}"
                    for task, request in zip(self.tasks, asked, strict=True)
                ),
                tuple(0 if isinstance(request, RowError) else request.limit for request in asked),
            )
            for content, kept, *asked in zip(whole, own, *requests, strict=True)
        ]
        block.rows = with_matches(block.rows, found)
        return block

    @functools.cached_property
    def _in_sorted_order(self) -> Workload:
        return order_fields(self, None, lambda prompter: tuple(sorted(prompter.field_columns)))

    def add_answers(
        self, rows: Block, occurrences: Sequence[int], replies: Sequence[Sequence[Reply]]
    ) -> Block:
        """An answer that was not asked for is null here, and no error, so that nothing counts it as one."""
        found = matches(rows)
        bare = [
            {name: value for name, value in (own or {}).items() if name != _MATCH} for own in rows.objects
        ]
        output = super().add_answers(
            dataclasses.replace(rows, objects=[own or None for own in bare]),
            [match.occurrence for match in found],
            replies,
        )
        answers, changes = self.merge.answers, {}
        errors = zip(*(output.column(answer.error) for answer in answers), strict=True)
        for index, (match, texts) in enumerate(zip(found, errors, strict=True)):
            fingerprints = tuple(
                for_server(fingerprint, task)
                if not own[index].error and task.depends_on_server(own[index], limit)
                else fingerprint
                for task, own, fingerprint, limit in zip(self.tasks, replies, *match[:2], strict=True)
            )
            values: dict[str, Any] = {_MATCH: match._replace(fingerprints=fingerprints)}
            failed = []
            for answer, stored, text in zip(answers, match.stored, texts, strict=True):
                if stored.is_current:
                    values[answer.error] = None
                elif text:
                    failed.append(RowError(*text.split(": ", 1)))
            changes[index] = Row(values, next(iter(failed), None))
        return output.with_changes(changes)

    def to_write(self, rows: Block, counts: Counter[str]) -> Block:
        """The answered rows that would change the output. Adds to `counts` what became of the others."""
        answers, changes = self.merge.answers, {}
        errors = zip(*(rows.column(answer.error) for answer in answers), strict=True)
        for index, (match, texts) in enumerate(zip(matches(rows), errors, strict=True)):
            values: dict[str, Any] = {}
            has_new_answer, differs, kept = False, False, 0
            for answer, ours, stored, error in zip(
                answers, match.fingerprints, match.stored, texts, strict=True
            ):
                fingerprint: str | None = ours
                if stored.is_current and not error:
                    values[answer.error] = str(NOT_SENT)
                    fingerprint = (
                        stored.fingerprint and answer_digits(stored.fingerprint) + ours[ANSWER_DIGITS:]
                    )
                if self.writes_fingerprints:
                    values[answer.fingerprint] = fingerprint
                    differs |= fingerprint != stored.fingerprint
                differs |= error != stored.error
                has_new_answer |= not (error or stored.is_current)
                kept += bool(error and stored.is_good)
            if match.is_writable:
                counts["answers_kept"] += kept
                # With nothing new to write, an old answer stays beside the old values that it is about.
                if has_new_answer or (differs and not kept):
                    changes[index] = Row(values)
        counts["rows_unwritten"] += len(rows) - len(changes)
        return rows.with_changes(changes).take(list(changes))


def _answer_digest(task: Task, request: EncodedRequest | RowError, row_hash: str) -> str:
    """Of all that shapes a stored answer. Tables hold it, so it must not change."""
    if isinstance(request, RowError):
        return digest(str(request).encode()).hex()
    formatter = task.output.formatter if isinstance(task, GenerateTask) else None
    rest = f" {request.limit} {formatter.identity if formatter else ''} {row_hash * task.reads_whole_row}"
    return digest(request.fingerprint + rest.encode()).hex()
