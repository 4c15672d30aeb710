"""A job's tasks and row options. It encodes rows and adds their answers, in plain Python."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from beam_llm.batching.config import PrefixBatchingConfig
from beam_llm.batching.keys import ChatPrefixKeyFn, PromptPrefixKeyFn, stable_digest
from beam_llm.batching.prompts import HASH_BYTES
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.core.hashing import content_hash
from beam_llm.engine.wire import Reply
from beam_llm.tasks.adapters import AdapterPicker
from beam_llm.tasks.base import EncodedRequest, Task
from beam_llm.tasks.spec import GenerateSpec
from beam_llm.tasks.values import mark_types
from beam_llm.user_code import describe_error, load_function, portable

Requests = list[EncodedRequest | RowError]
"""One task's, for each row."""

GROUP_BYTES = 8
_KEYED_ONLY = ("prefix_char_len", "prefix_delimiters", "prefix_shards")


@dataclass
class EncodedBlock:
    """Rows, each with all of its requests and its place in the order."""

    rows: Block
    requests: list[Requests]
    keys: list[bytes]
    """The row's group if the workload has groups, then its first request's sort key and fingerprint."""

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def take(self, indices: Sequence[int]) -> Self:
        requests = [[own[index] for index in indices] for own in self.requests]
        return type(self)(self.rows.take(indices), requests, [self.keys[index] for index in indices])

    @classmethod
    def concat(cls, blocks: Sequence[Self]) -> Self:
        by_task = zip(*(block.requests for block in blocks), strict=True)
        return cls(
            Block.concat([block.rows for block in blocks]),
            [list(itertools.chain.from_iterable(parts)) for parts in by_task],
            list(itertools.chain.from_iterable(block.keys for block in blocks)),
        )

    def fail(self, index: int, error: RowError) -> None:
        """Takes all of its requests from one row."""
        for own in self.requests:
            own[index] = error

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle several times faster than named ones.
        plain = [[r if isinstance(r, RowError) else tuple(r) for r in own] for own in self.requests]
        return _unpickle, (self.rows, plain, self.keys)


def _unpickle(rows: Block, plain: list[list[Any]], keys: list[bytes]) -> EncodedBlock:
    named = [[tuple.__new__(EncodedRequest, r) if type(r) is tuple else r for r in own] for own in plain]
    return EncodedBlock(rows, named, keys)


@dataclass(frozen=True)
class Workload:
    tasks: Sequence[Task]
    batching: PrefixBatchingConfig
    key_fn: Callable[[Any], Any] | None
    prefix_column: str | None
    pk_columns: tuple[str, ...]
    keep_columns: tuple[str, ...] | None
    is_bounded: bool
    carried_columns: tuple[str, ...] = ()
    """Partition columns that no request reads. They reach the output, and stay out of row ids."""
    prompt_names: tuple[str, ...] = ()
    """With the option `prompts`, each task's."""
    adapters: AdapterPicker | None = None

    @classmethod
    def of(cls, spec: GenerateSpec, *, bounded: bool, typed: bool) -> Self:
        """`typed` says that the rows go to a table, whose every column needs a type."""
        tasks = spec.tasks(typed=typed)
        key_fn = load_function(spec.key_fn) if isinstance(spec.key_fn, str) else spec.key_fn
        if isinstance(key_fn, PromptPrefixKeyFn | ChatPrefixKeyFn):
            raise ConfigurationError(
                "Here key_fn is a function of the row. Set prefix_char_len in its place."
            )
        keys = spec.pk_column or ()
        kept = None if spec.keep_columns is None else tuple(dict.fromkeys((*keys, *spec.keep_columns)))
        packed = portable(key_fn) if key_fn else None
        batching, names = _batching(spec, bounded), tuple(spec.prompts or ())
        workload = cls(tasks, batching, packed, spec.prefix_column, keys, kept, bounded, prompt_names=names)
        workload._check_prompt_names()
        workload._check_truncation(spec)
        return dataclasses.replace(workload, adapters=AdapterPicker.attach(spec, tasks))

    def _check_prompt_names(self) -> None:
        owners: dict[str, str] = {}
        for name, task in zip(self.prompt_names, self.tasks, strict=False):
            for field in self.fields(task):
                if (owner := owners.setdefault(field.name.casefold(), name)) != name:
                    raise ConfigurationError(
                        f'the prompts "{owner}" and "{name}" both make a column "{field.name}". Rename one.'
                    )

    def _check_truncation(self, spec: GenerateSpec) -> None:
        """The job's `truncate_column` must reach some prompt, and a prompt's own must reach that one."""
        own = [options.get("truncate_column") for options in (spec.prompts or {}).values()]
        asked = [(column, [self.tasks[index]], self.of_prompt(index)) for index, column in enumerate(own)]
        for column, tasks, whose in (*asked, (spec.truncate_column, self.tasks, "")):
            if column and not any(task.truncator and task.truncator.column == column for task in tasks):
                read = [name for task in tasks for name in task.input_columns() if name != column]
                raise ConfigurationError(
                    f'truncate_column{whose} would do nothing: "{column}" is not a column of text that '
                    f"the prompt shows.{did_you_mean(column, read)}"
                )

    def of_prompt(self, index: int) -> str:
        """Words that follow an option's name in a message, to say whose it is."""
        return f' of prompt "{self.prompt_names[index]}"' if self.prompt_names else ""

    def with_partitions(self, names: Iterable[str]) -> Self:
        """One that a request reads counts in the row's id: rows with one id must have one request."""
        read = {name for task in self.tasks for name in task.input_columns()}.union(self.pk_columns)
        read.update(self.adapters.input_columns() if self.adapters else ())
        return dataclasses.replace(self, carried_columns=tuple(name for name in names if name not in read))

    @property
    def has_groups(self) -> bool:
        """Whether something other than its prompt leads a row's place in the order."""
        return bool(self.key_fn or self.prefix_column or self.batching.strategy == "off")

    def input_columns(self) -> dict[str, str]:
        """Each input column that is named, with the option that names it."""
        return {
            **dict.fromkeys(self.keep_columns or (), "keep_columns"),
            **dict.fromkeys(self.pk_columns, "pk_column"),
            **({self.prefix_column: "prefix_column"} if self.prefix_column else {}),
            **(self.adapters.input_columns() if self.adapters else {}),
            **{
                name: option + self.of_prompt(index)
                for index, task in enumerate(self.tasks)
                for name, option in task.input_columns().items()
            },
        }

    def structured_columns(self) -> list[str]:
        """The input columns that are sent as they are, and not as text in a prompt."""
        return [
            name
            for task in self.tasks
            for name, option in task.input_columns().items()
            if option in ("messages_column", "params_column")
        ]

    def fields(self, task: Task) -> list[pa.Field]:
        """The task's columns in the output."""
        answer, *others = task.fields()
        has_row_id = task is self.tasks[0] and not self.pk_columns
        suffixes = ("_row_id", "_error") if has_row_id else ("_error",)
        others += [_truncated_field(task)] if task.truncator else []
        return [answer, *(pa.field(answer.name + suffix, pa.string()) for suffix in suffixes), *others]

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        """For an input of `schema`. A value that could not be read, or that the sink cannot hold, is null."""
        own = {field.name: field.with_nullable(True) for field in schema}
        kept = own if self.keep_columns is None else self.keep_columns
        added = (field for task in self.tasks for field in self.fields(task))
        return pa.schema([*(own.get(name, pa.field(name, pa.string())) for name in kept), *added])

    def check_columns(self, names: Sequence[str], table: str) -> None:
        for name, option in self.input_columns().items():
            if name not in names and {"custom_id", "method", "url", "body"} <= set(names):
                raise ConfigurationError(
                    f'{table} has no column "{name}", but has those of an OpenAI batch file. To send each '
                    'line\'s body, run a job with input_format="openai_batch".'
                )
            if name not in names:
                raise ConfigurationError(
                    f'column "{name}" is not in {table}.{did_you_mean(name, names)} '
                    f"(columns: {', '.join(names)}; named by {option})"
                )

    def check_clashes(self, input_columns: Iterable[str]) -> None:
        """Tables ignore the case of names, so this does too."""
        ours = {f.name.casefold(): index for index, task in enumerate(self.tasks) for f in self.fields(task)}
        kept = input_columns if self.keep_columns is None else self.keep_columns
        if clash := next((name for name in kept if str(name).casefold() in ours), None):
            cure = "Choose another output_column"
            if self.prompt_names:
                cure = f'Rename the prompt "{self.prompt_names[ours[str(clash).casefold()]]}"'
            raise ConfigurationError(
                f'the input already has a column "{clash}". {cure}, or leave that one out of keep_columns.'
            )

    def identify(self, rows: Block) -> Block:
        """Gives each row that has no id the hash of its key, or else of its content."""
        if None not in rows.ids:
            return rows
        for index, values in enumerate(self._without_carried(rows).values(self.pk_columns or None)):
            if self.pk_columns:
                own = content_hash({name: values.get(name) for name in self.pk_columns})
            else:
                own = (
                    content_hash(values, str(error))
                    if (error := rows.errors[index])
                    else content_hash(values)
                )
            rows.ids[index] = rows.ids[index] or own
        return rows

    def encode(self, rows: Block) -> EncodedBlock:
        """Builds each row's requests, or their errors, and drops the columns that are no longer needed."""
        rows = self.identify(rows)
        errors = rows.errors
        if self.pk_columns:
            errors = [
                a or self._null_key(b) for a, b in zip(errors, rows.values(self.pk_columns), strict=True)
            ]
        valid = [index for index, error in enumerate(errors) if not error]
        asked = self.task_input(rows if len(valid) == len(rows) else rows.take(valid))
        made = [task.requests(asked) if valid else () for task in self.tasks]
        made = self.adapters.apply(asked, made) if self.adapters else made
        requests: list[Requests] = [[error or next(own) for error in errors] for own in map(iter, made)]
        block = EncodedBlock(rows, requests, list(map(_order_key, rows.ids, *requests)))
        if self.has_groups:
            block.keys = list(map(bytes.__add__, self._groups(block), block.keys))
        if self.keep_columns is not None and not any(task.reads_whole_row for task in self.tasks):
            block.rows = rows.select(self.keep_columns)
        for task, own in zip(self.tasks, requests, strict=True):
            if task.truncator:  # It travels with the row, since a cut row may share its reply with another.
                flags = [None if isinstance(each, RowError) else each.is_truncated for each in own]
                block.rows = block.rows.append_columns([_truncated_field(task)], [flags])
        return block

    def task_input(self, rows: Block) -> Block:
        """The rows as requests are built from them."""
        return mark_types(self._without_carried(rows.restored()), self.structured_columns())

    def adapter_key(self, request: EncodedRequest) -> bytes:
        """Equal for requests to one adapter, which alone can share a prefix. Empty without `adapters`."""
        return request.sort_key[:HASH_BYTES] if self.adapters else b""

    def prefix_key(self, values: Mapping[str, Any]) -> Any:
        """The user's key for a row. Raises `RowError`."""
        if self.key_fn is None:
            return values.get(self.prefix_column or "")
        try:
            return self.key_fn(values)
        except Exception as error:
            raise RowError("invalid_input", f"key_fn raised {describe_error(error)}") from None

    def add_answers(
        self, rows: Block, occurrences: Sequence[int], replies: Sequence[Sequence[Reply]]
    ) -> Block:
        """The output rows, given each task's replies. A row's error is that of its first task to fail."""
        output = rows if self.keep_columns is None else rows.select(self.keep_columns)
        errors: list[RowError | None] = [None] * len(rows)
        # A stream's ids are its messages' own, and need no number.
        numbered = zip(rows.ids, occurrences, strict=True)
        row_ids = [f"{row_id}-{number}" for row_id, number in numbered] if self.is_bounded else rows.ids
        for task, own in zip(self.tasks, replies, strict=True):
            answers, *others = task.columns(rows.restored(), own)
            others += [rows.column(_truncated_field(task).name)] if task.truncator else []
            failed = [reply.error for reply in own]
            if isinstance(answers, list):
                failed = [a if isinstance(a, RowError) else e for a, e in zip(answers, failed, strict=True)]
                answers = [None if e else a for a, e in zip(answers, failed, strict=True)]
            fields = self.fields(task)
            ids = [row_ids] if len(fields) > len(others) + 2 else []
            messages = [error and str(error) for error in failed]
            output = output.append_columns(fields, [answers, *ids, messages, *others])
            errors = [first or error for first, error in zip(errors, failed, strict=True)]
        return dataclasses.replace(output, errors=errors)

    def _without_carried(self, rows: Block) -> Block:
        if not self.carried_columns:
            return rows
        arrays = {name: array for name, array in rows.arrays.items() if name not in self.carried_columns}
        return dataclasses.replace(rows, arrays=arrays)

    def _null_key(self, values: Mapping[str, Any]) -> RowError | None:
        for name in self.pk_columns:
            if values.get(name) is None:
                return RowError("invalid_input", f'the key column "{name}" is null.')
        return None

    def _groups(self, block: EncodedBlock) -> Iterable[bytes]:
        """What leads each row's place in the order. A row whose key cannot be made fails."""
        rows = block.rows
        if self.batching.strategy == "off":
            return (moment.to_bytes(GROUP_BYTES) for moment in itertools.count(time.time_ns()))
        groups = [bytes(GROUP_BYTES)] * len(rows)
        for index, values in enumerate(
            rows.restored().values(None if self.key_fn else [str(self.prefix_column)])
        ):
            if asked := [each for own in block.requests if not isinstance(each := own[index], RowError)]:
                try:
                    group = self.adapter_key(asked[0]) + stable_digest(self.prefix_key(values))
                    groups[index] = group[:GROUP_BYTES]
                except RowError as error:
                    block.fail(index, error.with_traceback(None))
        return groups


def _truncated_field(task: Task) -> pa.Field:
    return pa.field(f"{task.fields()[0].name}_truncated", pa.bool_())


def _order_key(row_id: str | None, *requests: EncodedRequest | RowError) -> bytes:
    """It ends in the fingerprint, so that equal requests meet in one range. So do equal rows that failed."""
    for request in requests:
        if not isinstance(request, RowError):
            return request.sort_key + request.fingerprint
    return str(row_id).encode()


def _batching(spec: GenerateSpec, bounded: bool) -> PrefixBatchingConfig:
    if spec.prefix_batching != "keyed" and (bounded or spec.prefix_batching == "off"):
        spec.refuse(*_KEYED_ONLY, because='unless prefix_batching is "keyed"')
    if bounded:
        spec.refuse("max_batch_duration_secs", because="on bounded input, where no row waits on a timer")
    return PrefixBatchingConfig(
        None,
        spec.prefix_char_len,
        spec.prefix_delimiters,
        spec.prefix_shards,
        spec.prefix_batching,
        batch_size=spec.batch_size,
        max_batch_duration_secs=spec.max_batch_duration_secs,
    )
