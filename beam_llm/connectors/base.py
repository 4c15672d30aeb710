"""The interface between a job and a kind of table."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pyarrow as pa

from beam_llm.connectors.merge import Merge
from beam_llm.core import progress
from beam_llm.core.block import Block
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.walk import unchanged

if TYPE_CHECKING:  # Beam takes seconds to load, and reading a few rows does without it.
    import apache_beam as beam


class Source(abc.ABC):
    """A table to read. Making one checks that it exists, and pins what will be read."""

    name: str
    """What messages call it."""
    schema: pa.Schema
    partitions: Sequence[pa.Field] = ()
    """The columns of `schema` that come from the names of folders."""

    def identity(self) -> str:
        """Tells this input from any other, so that two jobs are never taken for one that was resumed."""
        return self.name

    def version(self) -> str | None:
        """Changes whenever the rows may have. None if only reading them can tell."""
        return None

    @abc.abstractmethod
    def splits(self, limit: int | None) -> Iterable[Any]:
        """Parts that can be read in parallel, in the table's order. `limit` picks the same rows each time."""

    @abc.abstractmethod
    def read_split(self, split: Any) -> Iterable[Block]:
        """Blocks of `schema`. A row that cannot be parsed has an error that says where it is."""

    def blocks(self, limit: int | None = None) -> Iterator[Block]:
        """The whole table in its own order, without a pipeline."""
        for split in self.splits(limit):
            yield from self.read_split(split)

    def sections(self, count: int) -> list[Iterator[Block]]:
        """The table cut into at most `count` sections, to sample it by reading the start of each."""
        return [self._read_splits(run) for run in equal_runs(list(self.splits(None)), count)]

    def _read_splits(self, splits: Iterable[Any]) -> Iterator[Block]:
        return itertools.chain.from_iterable(map(self.read_split, splits))

    def estimate_rows(self, row_bytes: float) -> int | None:
        """About how many rows it has, if that is quick to tell. `row_bytes` is a sample's mean in Arrow."""
        return None

    def read(self, limit: int | None = None, *, parallel: bool = True) -> "beam.PTransform":
        """A root transform that gives the blocks."""
        import apache_beam as beam

        if parallel:
            splits, read = self._list_splits(limit) | beam.Reshuffle(), beam.FlatMap(self.read_split)
        else:
            splits, read = "Start" >> beam.Impulse(), beam.FlatMap(lambda _: self.blocks(limit))
        return splits | "ReadBlocks" >> read.with_output_types(Block)

    def _list_splits(self, limit: int | None) -> "beam.PTransform":
        import apache_beam as beam

        # On a worker, since a large table's list would not fit in a job's graph.
        return "Start" >> beam.Impulse() | "ListSplits" >> beam.FlatMap(lambda _: self.splits(limit))

    @abc.abstractmethod
    def places(self) -> Sequence[str]:
        """The canonical names of the files or tables read, to compare with `Sink.replaces`."""


def equal_runs(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """`items` cut into at most `count` runs of about equal length."""
    count = min(count, len(items))
    return [items[len(items) * at // count : len(items) * (at + 1) // count] for at in range(count)]


@dataclass(frozen=True)
class Write:
    """What one run writes."""

    schema: pa.Schema
    operation: Literal["overwrite", "append", "merge"]
    token: str
    """Names the commit. A resumed run has the same token, and a token never commits twice."""
    attempt: str
    """Names the staging area. Lower-case hex, and new for every launch."""
    partition_by: tuple[str, ...] = ()
    merge: Merge | None = None
    """With the operation "merge", which `retry_errors` has too."""

    def is_idle(self, staged: Sequence["Staged"]) -> bool:
        """Whether it is a merge with no rows and no `run_id` to record, which needs no commit."""
        return self.merge is not None and not any(part.rows for part in staged) and self.token == self.attempt

    def refusal(self, table: str, misfit: str) -> ConfigurationError:
        """For an append or a merge whose columns the table cannot take."""
        return ConfigurationError(
            f"cannot {'merge into' if self.merge else 'append to'} {table}: {misfit}. Write to another "
            "table, choose the columns with keep_columns, or in a batch job overwrite it."
        )


@dataclass(frozen=True)
class Staged:
    """Rows that are durable but not yet visible."""

    rows: int
    receipt: Any
    """Whatever the sink needs to commit them."""


class StoredRows(NamedTuple):
    """Some columns of the rows that an output already has. Its `source` lacks those that the output lacks."""

    source: Source
    as_stored: Callable[[Any], Any] = unchanged
    """A value as the source would give it back."""


class Destination(abc.ABC):
    """What the outputs of batch jobs and of streams have in common."""

    name: str
    """What messages call it."""
    holds_any_arrow_value = True
    """If so, only a block's `objects` need to pass `fit`."""

    @abc.abstractmethod
    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        """Sets to null, in place, each value that the sink cannot hold. Gives the reason by column."""


class Sink(Destination):
    """A table to write in two phases: workers stage, and one step commits."""

    def identity(self) -> str:
        """Its name, whatever the working folder."""
        return self.name

    @abc.abstractmethod
    def check(self, write: Write) -> None:
        """Raises `ConfigurationError` unless the destination is writable and can hold the schema."""

    @abc.abstractmethod
    def version(self) -> str:
        """Changes whenever the destination is written."""

    @abc.abstractmethod
    def has_rows(self) -> bool:
        """Whether an overwrite would destroy anything."""

    def stored(self, columns: Sequence[str]) -> StoredRows | None:
        """None if it has no rows. A sink that gives them must also commit a `Write.merge`."""
        raise ConfigurationError(
            f"rows cannot be matched with those of {self.name}. Write to one file, delta:PATH or BigQuery."
        )

    @abc.abstractmethod
    def is_committed(self, write: Write) -> bool:
        """Whether the destination already has the commit that `write.token` names."""

    @abc.abstractmethod
    def replaces(self, place: str) -> bool:
        """Whether a commit could change one of a source's `places`."""

    @abc.abstractmethod
    def stage(self, write: Write) -> "beam.PTransform":
        """A transform from validated `Block`s to `Staged`s, which count what was really written."""

    @abc.abstractmethod
    def commit(self, staged: Sequence[Staged], write: Write) -> None:
        """Makes `staged`, which may be empty, visible all at once. Safe to repeat under one token."""

    def warn_committed(self, write: Write) -> None:
        progress.warn(f'{self.name} already has the commit "{write.token}", so nothing was added.')

    @abc.abstractmethod
    def clean_up(self, write: Write) -> None:
        """Removes what the attempt staged and no commit uses. Called after success and failure alike."""
