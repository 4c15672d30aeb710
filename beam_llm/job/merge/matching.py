"""Compares the input's rows with the output's, by hashes of their keys. Plain Python."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from beam_llm.connectors.merge import ANSWER_DIGITS, Key, answer_digits
from beam_llm.core.block import Block
from beam_llm.core.hashing import digest
from beam_llm.job.merge.workload import MergeWorkload, StoredAnswer, for_server

# These two go through a shuffle, and plain tuples pickle several times faster than named ones.
InputEntry = tuple[bytes, tuple[str, ...], int, int]
"""The hash of a row's key, its fingerprints, its block's number and its index there."""
StoredEntry = tuple[bytes, int, tuple[tuple[bool, str | None, str | None], ...]]
"""The hash of a row's key, the number in its id, and the start of each `StoredAnswer`."""


class Verdict(NamedTuple):
    """About an input row that has to go on. The others are unchanged."""

    position: int
    stored: tuple[StoredAnswer, ...]
    occurrence: int
    rows_with_key: int
    is_writable: bool


def key_hash(key: Key | str | None) -> bytes:
    return digest(ascii(key).encode())


def stored_entries(rows: Block, workload: MergeWorkload) -> Iterator[StoredEntry]:
    """A row that has no key is known by its fingerprint, so that it is not added again every night."""
    merge = workload.merge
    for row in rows.values(merge.columns):
        if merge.only_errors and not merge.has_error(row):
            continue
        key, occurrence = merge.key(row), 0
        if key and not workload.pk_columns:
            content, _, number = key[0].rpartition("-")
            key, occurrence = (content,), int(number) if number.isdecimal() else 0
        # The answers themselves are not read, since they may be far larger than the rest.
        answers = tuple(
            (
                each.error in row and not row[each.error],
                row.get(each.fingerprint) or None,
                row.get(each.error) or None,
            )
            for each in merge.answers
        )
        yield key_hash(key or answers[0][1]), occurrence, answers


def match(
    inputs: Iterable[InputEntry], stored: Iterable[StoredEntry], workload: MergeWorkload, counts: Counter[str]
) -> Iterator[tuple[int, Verdict]]:
    """Each verdict with its block's number. Of the stored entries it holds only those that match."""
    by_key: dict[bytes, list[InputEntry]] = defaultdict(list)
    for entry in inputs:
        by_key[entry[0]].append(entry)
    found: dict[bytes, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for key, occurrence, states in stored:
        if key in by_key:
            found[key][occurrence].append(states)
        elif workload.only_errors:
            counts["errors_unmatched"] += 1

    for key, rows in by_key.items():
        rows.sort()
        there = found.get(key, {})
        if not workload.pk_columns:  # Identical rows, which differ only in the number in their ids.
            for row, occurrence in zip(rows, sorted(there), strict=False):
                yield (
                    row[2],
                    Verdict(row[3], _answers(row, there.pop(occurrence), workload), occurrence, 1, True),
                )
            counts["errors_unmatched"] += sum(map(len, there.values()))
        elif there or not workload.only_errors:
            answers = _answers(rows[0], there.get(0, []), workload)
            if len(rows) > 1:
                answers = tuple(each._replace(is_current=False) for each in answers)
            elif _is_unchanged(rows[0], answers):
                continue
            for row in rows:
                is_writable = len(rows) == 1 or (row is rows[0] and not workload.only_errors)
                yield row[2], Verdict(row[3], answers, 0, len(rows), is_writable)


def _answers(row: InputEntry, stored: Sequence[Any], workload: MergeWorkload) -> tuple[StoredAnswer, ...]:
    """What the stored rows with this row's key have for each task."""
    answers = []
    for index, (task, ours) in enumerate(zip(workload.tasks, row[1], strict=True)):
        own = [each[index] for each in stored]
        # Of several rows, it is not known which the commit will keep.
        _, fingerprint, error = own[0] if len(own) == 1 else StoredAnswer()[:3]
        if workload.only_errors:
            is_good = is_current = all(each[0] for each in own)
        else:
            is_good, theirs = any(each[0] for each in own), answer_digits(fingerprint)
            is_current = is_good and (
                theirs == answer_digits(ours) or theirs == answer_digits(for_server(ours, task))
            )
        answers.append(StoredAnswer(is_good, fingerprint, error, is_current))
    return tuple(answers)


def _is_unchanged(row: InputEntry, answers: Sequence[StoredAnswer]) -> bool:
    return all(
        each.is_current and str(each.fingerprint)[ANSWER_DIGITS:] == ours[ANSWER_DIGITS:]
        for each, ours in zip(answers, row[1], strict=True)
    )
