"""Where a job with no output keeps its rows."""

from beam_llm.connectors.files.sink import FileSink


class KeptResult(FileSink):
    """A Parquet file in a local run's folder."""

    def __init__(self, folder: str) -> None:
        super().__init__(f"{folder}/result.parquet")

    def identity(self) -> str:
        """The same for every run, so that a rerun finds the checkpoint though its folder is new."""
        return "result"
