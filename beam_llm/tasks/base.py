"""The interface between a kind of request and the steps that order, deduplicate, resume and send it."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from beam_llm.core.block import Block
from beam_llm.core.errors import RowError
from beam_llm.core.request import Prompt
from beam_llm.engine.client import Engine
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Call, Reply, Route

if TYPE_CHECKING:
    from beam_llm.tasks.truncate import Truncator


class EncodedRequest(NamedTuple):
    """One row's request, ready to send."""

    fingerprint: bytes
    """Equal for requests that get the same answer. It names the reply in checkpoints."""
    body: bytes
    """JSON that starts with the prompt, so that bodies share a prefix as far as prompts do."""
    sort_key: bytes = b""
    limit: int = 0
    """A bound on the answer that the fingerprint leaves out. See `Task.holds_under`."""
    is_shared: bool = True
    """False if each of several identical rows needs a reply of its own, as when sampling."""
    context: Any = None
    """What `Task.call` needs besides the body."""
    is_truncated: bool = False
    """Whether `truncate_column` was cut to make it."""


class Task(abc.ABC):
    """What is asked of a model for each row, and how its replies become columns.

    Attributes:
        engine: The servers to ask.
        route: The API to ask them by.
        reads_whole_row: Whether `columns` needs input columns that the output does not keep.
        value_type: The type of `Reply.value`, if a checkpoint has to keep that beside the reply.
        truncator: With `truncate_column`, what cuts it.
    """

    engine: EngineSpec
    route: Route
    reads_whole_row: bool = False
    value_type: pa.DataType | None = None
    truncator: "Truncator | None" = None

    @property
    def identity(self) -> str:
        """Tells what it asks from what another task asks, so that two jobs are not taken for one."""
        return f"{type(self).__name__} {self.input_columns()}"

    @abc.abstractmethod
    def input_columns(self) -> dict[str, str]:
        """Each input column that it reads, with the option that names it."""

    @abc.abstractmethod
    def fields(self) -> list[pa.Field]:
        """The columns that it adds. The first is the answer, and gets `_row_id` and `_error` beside it."""

    @abc.abstractmethod
    def requests(self, rows: Block) -> Sequence[EncodedRequest | RowError]:
        """Each row's request, or why it has none."""

    @abc.abstractmethod
    def columns(self, rows: Block, replies: Sequence[Reply]) -> list[Any]:
        """A list or an Arrow array for each of `fields`, given each row's reply.

        A reply with an error fails its row. So does a `RowError` in place of an answer.
        """

    def call(self, request: EncodedRequest) -> Call:
        return Call(self.route, request.body)

    def prompt(self, request: EncodedRequest) -> Prompt | None:
        """What a stream groups the request by, unless the user gives a key."""
        return None

    def check_engine(self, engine: Engine) -> None:  # noqa: B027
        """Raises `ConfigurationError` if the engine would fail every request. Called before any is sent."""

    def is_answer(self, reply: Reply) -> bool:
        """Whether a well-formed reply holds an answer. A checkpoint keeps and reuses no other."""
        return True

    def holds_under(self, reply: Reply, sent_limit: int, limit: int) -> bool:
        """Whether a stored reply is also the reply to the same request under another limit."""
        return False

    def depends_on_server(self, reply: Reply, limit: int) -> bool:
        """Whether the same model on a server with other settings might answer otherwise."""
        return False
