"""A loopback stand-in for the APIs that the checks ask. It starts as a project with nothing wrong.

Requests and replies are checked against the APIs' discovery documents.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from beam_llm.dataflow.checks.image import own_versions
from beam_llm.dataflow.shapes import GPUS
from tests.dataflow.server import REGION
from tests.support import discovery
from tests.support.google import PROJECT

REGISTRY = f"{REGION}-docker.pkg.dev"
DEFAULT_ACCOUNT = "1234-compute@developer.gserviceaccount.com"
COMPUTE = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"
_INDEX, _MANIFEST = "application/vnd.oci.image.index.v1+json", "application/vnd.oci.image.manifest.v1+json"


class Project:
    """Attributes:
    denied: Permissions that the caller lacks.
    workers_access: Policy Troubleshooter's answer for a permission, if it is not GRANTED.
    missing: Names of resources that do not exist.
    errors: For an API or a registry, the error of every call.
    """

    def __init__(self):
        self.disabled, self.denied, self.missing = set(), set(), set()
        self.workers_access, self.errors, self.calls, self.hosts, self.problems = {}, {}, [], set(), []
        self.gpu_zones = [f"{REGION}-a", f"{REGION}-b", "europe-west4-a"]
        self.quotas = {"NVIDIA_L4_GPUS": (64, 0), "GPUS_ALL_REGIONS": (64, 0)}
        self.private_access, self.routers = True, []
        self.image = {"architecture": "amd64", "config": {"Labels": own_versions()}}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.project = self
        self.address = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def registry(self, path, accept):
        *_, kind, reference = path.split("/")
        if reference in self.missing or (kind == "manifests" and _INDEX not in accept):
            return None
        if kind == "blobs":
            return self.image if reference == "sha256:config" else None
        if reference == "sha256:image":
            return {"mediaType": _MANIFEST, "config": {"digest": "sha256:config"}}
        platforms = {"sha256:provenance": "unknown", "sha256:image": "amd64"}
        manifests = [{"digest": name, "platform": {"architecture": cpu}} for name, cpu in platforms.items()]
        return {"mediaType": _INDEX, "manifests": manifests}

    def answer(self, call):
        given = call.parameters
        if any(part in self.missing for value in given.values() for part in str(value).split("/")):
            return None
        if call.method.endswith(".testIamPermissions"):
            held = [each for each in (call.body or given)["permissions"] if each not in self.denied]
            return {"permissions": held} if held else {}
        return getattr(self, "_" + "_".join(call.method.split(".")[-2:]))(given, call.body)

    def _services_batchGet(self, given, _):
        states = {
            name: "DIS" if name.rpartition("/")[2] in self.disabled else "EN" for name in given["names"]
        }
        return {"services": [{"name": name, "state": f"{state}ABLED"} for name, state in states.items()]}

    def _iam_troubleshoot(self, _, body):
        return {"access": self.workers_access.get(body["accessTuple"]["permission"], "GRANTED")}

    def _versions_access(self, given, _):
        return {"name": given["name"], "payload": {"data": "c2VjcmV0"}}

    def _acceleratorTypes_aggregatedList(self, given, _):
        """One zone a page."""
        kinds = [
            {"name": g.accelerator} for g in GPUS.values() if given["filter"] == f'name = "{g.accelerator}"'
        ]
        page = int(given.get("pageToken", 0))
        items = {f"zones/{zone}": {"acceleratorTypes": kinds} for zone in self.gpu_zones[page : page + 1]}
        items[f"zones/{REGION}-f"] = {"warning": {"code": "NO_RESULTS_ON_PAGE"}}
        return {"items": items, **({"nextPageToken": str(page + 1)} if self.gpu_zones[page + 1 :] else {})}

    def _quotas(self, is_global):
        return [
            {"metric": metric, "limit": float(limit), "usage": float(usage)}
            for metric, (limit, usage) in self.quotas.items()
            if metric.endswith("ALL_REGIONS") == is_global
        ]

    def _regions_get(self, *_):
        return {"quotas": self._quotas(False)}

    def _projects_get(self, *_):
        return {"defaultServiceAccount": DEFAULT_ACCOUNT, "quotas": self._quotas(True)}

    def _networks_get(self, given, _):
        regions = ("europe-west4", REGION)
        return {
            "subnetworks": [f"{COMPUTE}/regions/{each}/subnetworks/{given['network']}" for each in regions]
        }

    def _subnetworks_get(self, given, _):
        network = f"{COMPUTE}/global/networks/default"
        return {"name": given["subnetwork"], "network": network, "privateIpGoogleAccess": self.private_access}

    def _routers_list(self, *_):
        return {"items": self.routers} if self.routers else {}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        project, host = self.server.project, self.headers["Host"]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        api, reply = host.removesuffix(".googleapis.com"), None
        project.hosts.add(api)
        try:
            if api == host:
                reply = project.registry(self.path, self.headers["Accept"])
            else:
                (call,) = discovery.check_request(api, self.command, self.path, body)
                project.calls.append(call)
                discovery.check_reply(call, reply := project.answer(call))
        except discovery.Invalid as problem:
            project.problems.append(str(problem))
        error = project.errors.get(api) or (reply is None and {"code": 404, "message": "Not found"})
        data = json.dumps({"error": error} if error else reply).encode()
        self.send_response(error["code"] if error else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = _serve

    def log_message(self, *_):
        pass
