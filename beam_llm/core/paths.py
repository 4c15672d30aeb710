"""Where the package keeps things on this machine."""

import os
from contextlib import suppress
from pathlib import Path

from beam_llm.core.storage import make_private_folder


def cache_home() -> Path:
    """The folder for the CPU engine, models and default checkpoints. It is made for its owner alone."""
    if chosen := os.environ.get("BEAM_LLM_HOME"):
        home = Path(chosen).expanduser().absolute()
    else:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "beam-llm"
    # A folder that the user made may be shared on purpose. One that cannot be made fails whoever writes.
    with suppress(OSError):
        if not (chosen and home.exists()):
            make_private_folder(home)
    return home
