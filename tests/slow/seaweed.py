"""Installs SeaweedFS, an S3 server, from conda-forge: `python -m tests.slow.seaweed`.

Tests reach loopback only, so `make test-slow` runs this first. It needs micromamba.
"""

import subprocess

from beam_llm.core.paths import cache_home

FOLDER = cache_home() / "seaweedfs"
WEED = FOLDER / "bin" / "weed"

if __name__ == "__main__" and not WEED.exists():
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", "-qy", "-p", FOLDER, *channel, "seaweedfs"], check=True)
