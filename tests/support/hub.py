"""A loopback server that answers as the Hugging Face Hub does, for folders on this machine.

with Hub() as hub:
    hub.add("org/name", folder)
    hub.use(monkeypatch, tmp_path)  # This process and its children now see only this Hub.
"""

import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

_LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".onnx", ".gguf", ".parquet")
_API = re.compile(
    r"/api/(?:models|(?P<kind>datasets))/(?P<repo>[^/]+/[^/]+)"
    r"(?:/(?P<call>revision|tree)/(?P<revision>[^/]+)(?:/(?P<folder>.+))?)?/?"
)
_FILE = re.compile(
    r"(?P<cdn>/cdn)?(?:/(?P<kind>datasets))?/(?P<repo>[^/]+/[^/]+)"
    r"/resolve/(?P<revision>[^/]+)/(?P<name>.+)"
)


def _hash(path, hasher):
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hasher).hexdigest()


def _describe(name, path):
    """A file as the Hub lists it. For a large file, Git holds only a pointer."""
    size = path.stat().st_size
    entry = {"type": "file", "path": name, "size": size}
    if not name.endswith(_LFS_SUFFIXES):
        return entry | {"oid": _hash(path, hashlib.sha1(b"blob %d\0" % size))}
    sha256 = _hash(path, hashlib.sha256())
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()
    oid = hashlib.sha1(b"blob %d\0" % len(pointer) + pointer).hexdigest()
    return entry | {"oid": oid, "lfs": {"oid": sha256, "size": size, "pointerSize": len(pointer)}}


def _repo_name(match):
    return f"datasets/{match['repo']}" if match["kind"] else match["repo"]


@dataclass
class _Repo:
    token: str | None = None
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)


class Hub:
    """
    Attributes:
        url: The value for HF_ENDPOINT.
        sent: The bytes served of each file name.
        requests: The path of every request.
        faults: For a file name, what to do to its next requests, one each: "corrupt", "drop" (half of
            the bytes), "stall" (half of the bytes, and the rest once `release` is set) or a status.
            Under "api", statuses for the next look-ups.
        stalled: Set once a request has stalled.
        honours_ranges: False answers every request with the whole file, as some mirrors do.
    """

    def __init__(self):
        self.repos = {}
        self.sent = Counter()
        self.requests = []
        self.faults = {}
        self.stalled = threading.Event()
        self.release = threading.Event()
        self.honours_ranges = True
        self.lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def add(self, repo, folder, *, revision="main", token=None):
        """Commits the folder's files, and returns the commit. With `token`, it is gated.

        A data set's `repo` is `datasets/org/name`.
        """
        paths = {p.relative_to(folder).as_posix(): p for p in sorted(Path(folder).rglob("*")) if p.is_file()}
        files = {name: (path, _describe(name, path)) for name, path in paths.items()}
        commit = hashlib.sha1(json.dumps([entry for _, entry in files.values()]).encode()).hexdigest()
        stored = self.repos.setdefault(repo, _Repo())
        stored.token, stored.refs[revision], stored.commits[commit] = token, commit, files
        return commit

    def env(self, home):
        """The variables that point a new process here, with an empty Hugging Face cache under `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(Path(home, "huggingface")),
            "HF_HUB_CACHE": str(Path(home, "huggingface", "hub")),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
        }

    def use(self, monkeypatch, home):
        """Sets `env(home)`, and the constants that huggingface_hub read from it on import."""
        from huggingface_hub import constants

        env = self.env(home)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path(env["HF_HOME"], "token")))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for name, value in env.items():
            monkeypatch.setenv(name, value)

    def close(self):
        """From now on, connections are refused."""
        self.release.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or not (repo := hub.repos.get(_repo_name(match))):
            # The Hub does not tell a stranger whether a private model exists.
            return self._refuse(401, "RepoNotFound")
        revision = unquote(match["revision"] or "main")
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return self._refuse(404, "RevisionNotFound")
        files = repo.commits[commit]
        if match.re is _FILE:
            return self._resolve(match, repo, commit)
        if hub.faults.get("api"):
            return self._start(hub.faults["api"].pop(0), 0, {})
        if match["call"] == "tree":
            return self._tree(files, unquote(match["folder"] or ""))
        siblings = [{"rfilename": name} for name in files]
        return self._json(
            {"id": match["repo"], "sha": commit, "gated": bool(repo.token), "siblings": siblings}
        )

    do_HEAD = do_GET

    def _tree(self, files, folder):
        start = f"{folder}/" if folder else ""
        names = [name for name in files if name.startswith(start)]
        if not names:
            return self._refuse(404, "EntryNotFound")
        is_recursive = "recursive=true" in self.path.lower()
        return self._json([files[name][1] for name in names if is_recursive or "/" not in name[len(start) :]])

    def _resolve(self, match, repo, commit):
        name = unquote(match["name"])
        if repo.token and not match["cdn"] and self.headers["Authorization"] != f"Bearer {repo.token}":
            return self._refuse(401, "GatedRepo")
        if name not in repo.commits[commit]:
            return self._refuse(404, "EntryNotFound")
        path, entry = repo.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if "lfs" in entry and not match["cdn"]:
            target = f"{self.server.hub.url}/cdn/{_repo_name(match)}/resolve/{commit}/{quote(name)}"
            target += "?Signature=signed"
            linked = {"Location": target, "X-Linked-ETag": headers["ETag"], "X-Linked-Size": entry["size"]}
            return self._start(302, 0, headers | linked)
        if self.command == "HEAD":
            return self._start(200, entry["size"], headers)
        return self._send(name, path, entry["size"], headers)

    def _send(self, name, path, size, headers):
        hub = self.server.hub
        with hub.lock:
            fault = hub.faults[name].pop(0) if hub.faults.get(name) else None
        if isinstance(fault, int):
            self._start(fault, 0, {})
            return
        start, end, status = 0, size, 200
        if hub.honours_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, end, status = int(asked[1]), int(asked[2] or size - 1) + 1, 206
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._start(status, end - start, headers)
        with path.open("rb") as stream:
            stream.seek(start)
            self._copy(name, stream, (start + end) // 2, flip=fault == "corrupt")
            if fault == "stall":
                hub.stalled.set()
                hub.release.wait()
            if fault != "drop":
                self._copy(name, stream, end, flip=False)

    def _copy(self, name, stream, end, flip):
        hub = self.server.hub
        while block := stream.read(min(1 << 20, end - stream.tell())):
            with hub.lock:
                hub.sent[name] += len(block)
            try:
                self.wfile.write(bytes([block[0] ^ 1]) + block[1:] if flip else block)
            except ConnectionError:
                return

    def _refuse(self, status, code):
        self._json({"error": code}, status, {"X-Error-Code": code})

    def _json(self, value, status=200, headers=None):
        body = json.dumps(value).encode()
        self._start(status, len(body), {"Content-Type": "application/json", **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body)

    def _start(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
