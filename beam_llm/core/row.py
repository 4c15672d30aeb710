"""One row of a table, as a parser or a stream gives it."""

from dataclasses import dataclass
from typing import Any

from beam_llm.core.errors import RowError


@dataclass(slots=True)
class Row:
    """Column values as plain Python objects, and the reason if the row has failed.

    Beam pickles a class of ours, whereas it encodes a bare dict string by string and raises on a
    lone surrogate, even between fused steps.
    """

    values: dict[str, Any]
    error: RowError | None = None
    id: str | None = None
    """An identity that the source gives, such as a message's id."""
