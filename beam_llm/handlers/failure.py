"""What a handler gives in place of an answer."""

import dataclasses
from typing import Any

from beam_llm.core.errors import RowError
from beam_llm.core.response import Response


@dataclasses.dataclass(frozen=True)
class Failure:
    """Stands in a failed request's place. Reading it as an answer raises its `error`."""

    error: RowError
    response: Response | None = None
    """The server's reply, if it was a formatter that failed."""

    @property
    def choices(self) -> Any:
        raise self.error

    @property
    def usage(self) -> Any:
        raise self.error

    def __bool__(self) -> bool:
        return False
