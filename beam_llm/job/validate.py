"""A value that the output cannot hold makes an error row, where it would otherwise fail the write."""

import functools
from collections.abc import Iterator

from beam_llm.connectors.base import Destination, Write
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.core.row import Row
from beam_llm.inference.workload import Workload


class SinkValidator:
    def __init__(self, sink: Destination, write: Write, workload: Workload) -> None:
        self.workload = workload
        self.answer_columns = [task.fields()[0].name for task in workload.tasks]
        self._sink, self._write = sink, write
        self._answer_of = {
            field.name: answer
            for task, answer in zip(workload.tasks, self.answer_columns, strict=True)
            for field in workload.fields(task)
        }
        self._kept = [name for name in write.schema.names if name not in self._answer_of]

    def validate_input(self, block: Block) -> Block:
        """Fails rows now, before their answers are paid for."""
        failed = {
            index: Row({}, self._error(reasons))
            for index, reasons in self._find_misfits(block, self._kept)
            if not block.errors[index]
        }
        return block.with_changes(failed) if failed else block

    def validate_output(self, block: Block) -> Block:
        """Sets each value that does not fit to null, and the row's answer with it."""
        changes, column = {}, functools.cache(block.column)
        for index, reasons in self._find_misfits(block, self._write.schema.names):
            own, error = self._error(reasons), block.errors[index]
            if error is None:
                error = own
                progress.count({f"errors_{error.code}": 1})
            elif own.message != error.message:
                error = RowError(error.code, f"{error.message} Also, {own.message}")
            changes[index] = Row(dict.fromkeys(reasons), error)
            for answer in self.answer_columns:
                if its := {n: why for n, why in reasons.items() if self._answer_of.get(n, answer) == answer}:
                    own, message = self._error(its), column(f"{answer}_error")[index]
                    if not message or f"{answer}_error" in its:  # The error itself may be what did not fit.
                        message = str(own)
                    elif not message.endswith(own.message):
                        message = f"{message} Also, {own.message}"
                    changes[index].values |= {answer: None, f"{answer}_error": message}
        return block.with_changes(changes) if changes else block

    def _find_misfits(self, block: Block, columns: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
        rows = block.objects if self._sink.holds_any_arrow_value else block.values(columns)
        for index, values in enumerate(rows):
            if values and (
                reasons := self._sink.fit({n: values[n] for n in columns if n in values}, self._write)
            ):
                yield index, reasons

    def _error(self, reasons: dict[str, str]) -> RowError:
        name, reason = next(iter(reasons.items()))
        message = f'{self._sink.name} cannot hold the value of "{name}": {reason}'
        return RowError("invalid_output" if name in self._answer_of else "invalid_input", message)
