"""Tables kept as plain files, local or on Cloud Storage."""

from typing import TYPE_CHECKING, Any

from beam_llm.connectors.files.source import FileSource

if TYPE_CHECKING:
    from beam_llm.connectors.files.sink import FileSink

__all__ = ["FileSink", "FileSource"]


def __getattr__(name: str) -> Any:
    """The sink is loaded on first use. It imports Beam, which reading does not need."""
    if name != "FileSink":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from beam_llm.connectors.files.sink import FileSink

    return FileSink
