"""Where the package keeps things on this machine."""

import os
from contextlib import suppress
from pathlib import Path

from beam_llm.core.storage import make_private_folder


def cache_home() -> Path:
    """The folder for the CPU engine, models and default checkpoints. Whoever writes there makes it.

    The default one is closed to other users. One that the user chose may be shared on purpose.
    """
    if chosen := os.environ.get("BEAM_LLM_HOME"):
        return Path(chosen).expanduser().absolute()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "beam-llm"
    with suppress(OSError):
        if home.is_dir():
            make_private_folder(home)
    return home
