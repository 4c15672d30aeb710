"""Commits staged files to a table's log, exactly once."""

import posixpath
import random
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import apache_beam as beam

from beam_llm.connectors.base import Sink, Staged, StoredRows, Write
from beam_llm.connectors.delta import writer
from beam_llm.connectors.delta.layout import Layout, plan_layout
from beam_llm.connectors.delta.merge import FileMerge
from beam_llm.connectors.delta.source import DeltaSource
from beam_llm.connectors.delta.table import TablePath, arrow_schema, open_table, storage_options, table_root
from beam_llm.core import progress, storage
from beam_llm.core.arrow import fit_arrow
from beam_llm.core.errors import ConfigurationError, JobError

if TYPE_CHECKING:
    from deltalake import CommitProperties, DeltaTable

_COMMIT_TRIES = 30


class DeltaSink(Sink):
    """A Delta table, which the commit creates if there is none."""

    def __init__(self, path: TablePath) -> None:
        self.root = table_root(path)
        self.name = f"delta:{self.root}"
        self._checked: dict[str, Layout] = {}

    def layout(self, write: Write) -> Layout:
        """The layout of the attempt's files, as the table stood when it was first asked for."""
        if write.attempt not in self._checked:
            self._checked[write.attempt] = plan_layout(write, open_table(self.root), self.name)
        return self._checked[write.attempt]

    def check(self, write: Write) -> None:
        self._checked.pop(write.attempt, None)
        self.layout(write)
        with storage.explained(f"write to {self.name}"):
            storage.check_writable(f"{self.root}/_probe-{write.attempt}")

    def version(self) -> str:
        table = open_table(self.root)
        return "" if table is None else f"{table.metadata().id} {table.version()}"

    def has_rows(self) -> bool:
        table = open_table(self.root)
        return table is not None and bool(table.file_uris())

    def stored(self, columns: Sequence[str]) -> StoredRows | None:
        if (table := open_table(self.root)) is None or not table.file_uris():
            return None
        present = [name for name in columns if name in arrow_schema(table).names]
        return StoredRows(DeltaSource(self.root, columns=present or None))

    def replaces(self, place: str) -> bool:
        return place == self.root or place.startswith(f"{self.root}/")

    def fit(self, values: dict[str, Any], write: Write) -> dict[str, str]:
        return fit_arrow(values, write.schema)

    def stage(self, write: Write) -> beam.PTransform:
        return beam.ParDo(writer.WriteFiles(self.root, self.layout(write)), write.attempt)

    def is_committed(self, write: Write) -> bool:
        return _has_commit(open_table(self.root), write)

    def commit(self, staged: Sequence[Staged], write: Write) -> None:
        """Records the token as an application transaction, in the same log entry as the files.

        delta-rs would record a token twice, so its own retries are off: each try looks for the
        token in a fresh snapshot, and succeeds only as that snapshot's very next version.
        """
        from deltalake.exceptions import DeltaError

        if write.is_idle(staged) and open_table(self.root) is not None:
            return
        merge = FileMerge(self.root, staged, write) if write.merge else None
        for tries in range(1, _COMMIT_TRIES + 1):
            table = open_table(self.root)
            if _has_commit(table, write):
                self.warn_committed(write)
                return
            version = _version(table)
            try:
                self._commit_next(table, staged, write, merge)
                return
            except (DeltaError, OSError) as error:
                if _version(open_table(self.root)) == version or tries == _COMMIT_TRIES:
                    raise JobError(f"cannot commit to {self.name}: {error}") from error
            time.sleep(random.uniform(0, 0.1 * tries))

    def _commit_next(
        self, table: "DeltaTable | None", staged: Sequence[Staged], write: Write, merge: FileMerge | None
    ) -> None:
        from deltalake import CommitProperties, Schema, TableFeatures
        from deltalake.transaction import AddAction, create_table_with_add_actions

        layout = plan_layout(write, table, self.name)
        partition_by = list(layout.partition_by)
        actions: list[Any] = [AddAction(**file.receipt) for file in staged]
        if not _same_files(layout, self.layout(write)):
            raise JobError(f"the columns or partitions of {self.name} changed during the job. Run it again.")
        # A relaunch that finishes first takes this job for dead, and removes its files.
        if not storage.all_exist([f"{self.root}/{action.path}" for action in actions]):
            raise JobError(f"files staged for {self.name} were removed before the commit. Run it again.")
        schema = Schema.from_arrow(layout.table)
        if merge:
            actions = merge.actions(table, layout)
        if table is None:
            create_table_with_add_actions(
                self.root,
                schema,
                actions,
                partition_by=partition_by,
                storage_options=storage_options(self.root),
                commit_properties=_marked(write, 0),
            )
            return
        features = table.protocol().reader_features or ()
        if '"timestamp_ntz"' in schema.to_json() and "timestampNtz" not in features:
            # An overwrite does not add the feature, and no reader opens a table that lacks it.
            table.alter.add_feature(
                TableFeatures.TimestampWithoutTimezone,
                allow_protocol_versions_increase=True,
                commit_properties=CommitProperties(max_commit_retries=0),
            )
        if merge and (added := schema.fields[len(table.schema().fields) :]):
            # Only an overwrite can change the schema along with the files.
            table.alter.add_columns(added, commit_properties=CommitProperties(max_commit_retries=0))
        mode, properties = "append" if merge else write.operation, _marked(write, table.version() + 1)
        table.create_write_transaction(actions, mode, schema, partition_by, commit_properties=properties)

    def clean_up(self, write: Write) -> None:
        strays = writer.files_of(self.root, write.attempt)
        if strays and (table := open_table(self.root)) is not None:
            files = table.file_uris()
            # Time travel needs the files of the token's commit, even if a later one replaced them.
            version = table.transaction_version(_app_id(write))
            if version not in (None, table.version()):
                try:
                    files += (open_table(self.root, version) or table).file_uris()
                except ConfigurationError as error:
                    progress.warn(f"Unused files are left for VACUUM: {error}")
                    return
            used = {posixpath.basename(uri) for uri in files}
            strays = [path for path in strays if posixpath.basename(path) not in used]
        writer.delete_files(self.root, strays)


def _marked(write: Write, version: int) -> "CommitProperties":
    """Makes a commit the given version of its table or nothing, and records that under the token."""
    from deltalake import CommitProperties, Transaction

    mark = Transaction(_app_id(write), version, time.time_ns() // 1_000_000)
    return CommitProperties(max_commit_retries=0, app_transactions=[mark])


def _has_commit(table: "DeltaTable | None", write: Write) -> bool:
    return table is not None and table.transaction_version(_app_id(write)) is not None


def _app_id(write: Write) -> str:
    return "beam-llm:" + write.token.encode(errors="backslashreplace").decode()


def _version(table: "DeltaTable | None") -> int | None:
    return None if table is None else table.version()


def _same_files(now: Layout, then: Layout) -> bool:
    """Whether files that were written for one layout are right for the other."""
    return now.partition_by == then.partition_by and all(
        now.table.field(name).type == then.table.field(name).type for name in now.rows.names
    )
