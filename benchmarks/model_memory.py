"""Measures the memory that downloading and staging one large file adds.

    python -m benchmarks.model_memory [--gigabytes 2]

Each step runs in a new process against servers on loopback. Its figure is the peak resident memory
less the resident memory after imports. It needs free disk of three times the file's size.
"""

import argparse
import base64
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from beam_llm.core.options import ModelOptions
from beam_llm.models import fetch_model, resolve_model, stage_model
from beam_llm.models.checksums import checksum_of
from tests.support.hub import Hub

LIMIT_MB = 300
REPO = "benchmark/large"
BUCKET = "gs://benchmark"
BLOCK_BYTES = 1 << 20


class DiskBucket(BaseHTTPRequestHandler):
    """Cloud Storage's list, metadata, ranged read and resumable upload, over a folder.

    The emulator that the tests use rewrites a whole object for each chunk, too slowly for gigabytes.
    """

    folder: Path
    objects: dict[str, dict[str, object]]

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if "/o/" not in path:
            self.answer(200, {"items": list(self.objects.values())})
            return
        name = unquote(path.partition("/o/")[2])
        if "Range" not in self.headers:
            self.answer(200, self.objects[name])
            return
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.send_response(206)
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        with (self.folder / name).open("rb") as stream:
            self.connection.sendfile(stream, first, last + 1 - first)

    def do_POST(self) -> None:
        name = json.loads(self.body())["name"]
        self.answer(200, {}, Location=f"http://{self.headers['Host']}/upload?name={quote(name)}")

    def do_PUT(self) -> None:
        path = self.folder / parse_qs(urlsplit(self.path).query)["name"][0]
        with path.open("ab") as stream:
            stream.write(self.body())
        size = path.stat().st_size
        if self.headers["Content-Range"].rpartition("/")[2] != str(size):
            self.answer(308, {}, Range=f"bytes=0-{size - 1}")
            return
        crc32c = base64.b64encode(bytes.fromhex(checksum_of(path, "crc32c").partition(":")[2])).decode()
        self.objects[path.name] = {"name": path.name, "size": size, "generation": 1, "crc32c": crc32c}
        self.answer(200, self.objects[path.name])

    def body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def answer(self, status: int, value: object, **headers: str) -> None:
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def memory_mb(field: str) -> float:
    """Linux's own count, which unlike sampling misses no peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def run_step(step: str, cache: str) -> None:
    import beam_llm.models.gcs
    import beam_llm.models.hub  # noqa: F401

    options = ModelOptions.parse(model_name=BUCKET if step == "gcs" else REPO, model_cache_dir=cache)
    before = memory_mb("VmRSS")
    if step == "stage":
        stage_model(options, BUCKET)
    else:
        fetch_model(resolve_model(options), options)
    print(memory_mb("VmHWM") - before)


def measure(root: Path, gigabytes: float) -> dict[str, float]:
    for name in ("model", "bucket"):
        (root / name).mkdir()
    (root / "model" / "config.json").write_text("{}")
    with (root / "model" / "model.safetensors").open("wb") as stream:
        for _ in range(round(gigabytes * 1024)):
            stream.write(os.urandom(BLOCK_BYTES))
    DiskBucket.folder, DiskBucket.objects = root / "bucket", {}
    added = {}
    with Hub() as hub, ThreadingHTTPServer(("127.0.0.1", 0), DiskBucket) as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        hub.add(REPO, root / "model")
        env = os.environ | hub.env(root) | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{bucket.server_port}"}
        for step in ("hub", "stage", "gcs"):
            with tempfile.TemporaryDirectory(dir=root) as cache:
                command = [sys.executable, "-m", "benchmarks.model_memory", "--step", step, cache]
                added[step] = float(subprocess.check_output(command, env=env))
            print(f"{step}: {added[step]:.0f} MB added", flush=True)
        bucket.shutdown()
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2, help="the file's size, in GiB")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        run_step(*arguments.step)
        return
    with tempfile.TemporaryDirectory(prefix="model-memory-") as root:
        added = measure(Path(root), arguments.gigabytes)
    if max(added.values()) >= LIMIT_MB:
        sys.exit(f"A step added {LIMIT_MB} MB or more.")


if __name__ == "__main__":
    main()
