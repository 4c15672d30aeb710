"""A loopback Unity Catalog. Each request and reply must pass unchanged through its own client's types."""

import base64
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from unitycatalog.client import models

API = "/api/2.1/unity-catalog"
TOKEN = "dapi-secret"
PRINCIPAL = ("client", "client-secret")
_REPLIES = {
    r"catalogs/[^/]+": models.CatalogInfo,
    r"schemas/[^/]+": models.SchemaInfo,
    r"tables/[^/]+": models.TableInfo,
    r"models/[^/]+": models.RegisteredModelInfo,
    r"models/[^/]+/versions": models.ListModelVersionsResponse,
    r"models/[^/]+/versions/\d+": models.ModelVersionInfo,
}


def checked(type_, body):
    """The type drops a field that it does not know, and refuses a missing or mistyped one."""
    assert json.loads(json.dumps(type_.from_dict(body).to_dict())) == body, f"not a {type_.__name__}: {body}"
    return body


class Catalog(ThreadingHTTPServer):
    """
    Attributes:
        objects: What there is, by its path, such as `tables/main.support.tickets`.
        extensions: By the same path, fields that only Databricks has. They replace the object's own.
        faults: By method, statuses for its next requests.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.extensions, self.faults, self.requests, self.problems = {}, {}, {}, [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add_table(self, name, location, **more):
        table = {"table_type": "EXTERNAL", "data_source_format": "DELTA", "storage_location": str(location)}
        self.objects[f"tables/{name}"] = {**_names(name, "name"), **table, **more}

    def add_model(self, name, *folders):
        self.objects[f"models/{name}"] = {**_names(name, "name"), "full_name": name}
        versions = [
            {
                **_names(name, "model_name"),
                "version": n,
                "status": "READY",
                "storage_location": folder.as_uri(),
            }
            for n, folder in enumerate(folders, 1)
        ]
        self.objects[f"models/{name}/versions"] = {"model_versions": versions}
        self.objects |= {f"models/{name}/versions/{each['version']}": each for each in versions}

    def handle_error(self, request, client_address):
        self.problems.append(repr(sys.exception()))

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        assert self.problems == []


def _names(name, last):
    return dict(zip(("catalog_name", "schema_name", last), name.split("."), strict=True))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        catalog, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        catalog.requests.append((self.command, path))
        if path == "/oidc/v1/token":
            return self._sign_in(parse_qs(body))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._refuse(401, "UNAUTHENTICATED")
        if catalog.faults.get(self.command):
            return self._refuse(catalog.faults[self.command].pop(0), "PERMISSION_DENIED")
        path = path.removeprefix(f"{API}/")
        if (self.command, path) == ("POST", "tables"):
            table = checked(models.CreateTable, json.loads(body))
            path = "tables/{catalog_name}.{schema_name}.{name}".format(**table)
            if catalog.objects.setdefault(path, table) is not table:
                return self._refuse(409, "ALREADY_EXISTS")
        if path not in catalog.objects:
            return self._refuse(404, "NOT_FOUND")
        (type_,) = (type_ for route, type_ in _REPLIES.items() if re.fullmatch(route, path))
        return self._send(200, checked(type_, catalog.objects[path]) | catalog.extensions.get(path, {}))

    do_POST = do_GET

    def _sign_in(self, form):
        assert form == {"grant_type": ["client_credentials"], "scope": ["all-apis"]}
        if (
            self.headers["Authorization"]
            != f"Basic {base64.b64encode(':'.join(PRINCIPAL).encode()).decode()}"
        ):
            return self._send(401, {"error": "invalid_client"})
        return self._send(200, {"access_token": TOKEN, "token_type": "Bearer", "expires_in": 3600})

    def _refuse(self, status, code):
        self._send(status, {"error_code": code, "message": code.lower().replace("_", " ")})

    def _send(self, status, value):
        body = json.dumps(value).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)
