"""Checks HTTP requests against Google's discovery documents, more strictly than the emulators do.

A request must match a method, and have only that method's parameters and its body's fields, each of the
right type. `checked_requests` does that for all that a process sends through requests or httplib2.
"""

import email
import functools
import gzip
import json
import os
import re
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import httplib2
import pytest
import requests

VERSIONS = {"bigquery": "v2", "dataflow": "v1b3"}
# BigQuery's own client sends this.
_UNDOCUMENTED = {("bigquery.jobs.get", "projection")}
_TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
}


class Invalid(AssertionError):
    pass


class Call(NamedTuple):
    method: str
    """Its id, such as storage.objects.get."""
    parameters: dict
    body: object


@functools.cache
def _document(api):
    name = f"discovery_cache/documents/{api}.{VERSIONS.get(api, 'v1')}.json"
    return json.loads((files("googleapiclient") / name).read_text())


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


@functools.cache
def _routes(api):
    document, routes = _document(api), []
    for method in _methods(document):
        paths = [f"/{document['servicePath']}{method['path']}"]
        paths += [each["path"] for each in method.get("mediaUpload", {}).get("protocols", {}).values()]
        paths += [f"/download{paths[0]}"] * method.get("supportsMediaDownload", False)
        for path in paths:
            names = re.findall(r"\{\+?([^}]+)\}", path)
            pattern = re.sub(r"\{[^+}]+\}", "([^/]+)", re.sub(r"\{\+[^}]+\}", "(.+)", path))
            routes.append((len(re.sub(r"\{.*?\}", "", path)), pattern, names, method))
    return sorted(routes, key=lambda route: -route[0])


_compiled = functools.cache(re.compile)  # Compute Engine has more methods than re keeps patterns.


def _route(api, verb, path):
    for _, pattern, names, method in _routes(api):
        if method["httpMethod"] == verb and (found := _compiled(pattern).fullmatch(path)):
            values = dict(zip(names, map(unquote, found.groups()), strict=True))
            if all(re.fullmatch(method["parameters"][n].get("pattern", "(?s).+"), values[n]) for n in names):
                return method, values
    raise Invalid(f"{api} has no method {verb} {path}")


def check_request(api, verb, url, body=None, content_type="application/json"):
    """The calls that one request makes, which for a batch are several."""
    document, (_, _, path, query, _) = _document(api), urlsplit(url)
    query = parse_qs(query, keep_blank_values=True)
    if path == f"/{document['batchPath']}":
        return _check_batch(api, _parts(body, content_type))
    if "upload_id" in query:  # The bytes of a resumable upload, sent where the service said.
        return []
    method, values = _route(api, verb, path)
    known = document["parameters"] | method.get("parameters", {})
    for name, given in query.items():
        if name in ("$alt", "alt") or (method["id"], name) in _UNDOCUMENTED:
            continue
        if name not in known or (len(given) > 1 and not known[name].get("repeated")):
            raise Invalid(f"{method['id']} does not take {name}={given}")
        for text in given:
            _check_parameter(known[name], text, f"{method['id']}: {name}", "$alt" in query)
        values[name] = given if known[name].get("repeated") else given[0]
    if missing := [name for name, each in known.items() if each.get("required") and name not in values]:
        raise Invalid(f"{method['id']} needs {missing}")
    if content_type.startswith("multipart/"):
        body = _parts(body, content_type)[0]
    body = json.loads(body) if body and values.get("uploadType") != "media" else None
    if body:
        if "request" not in method:
            raise Invalid(f"{method['id']} takes no body")
        check_value(api, method["request"], body, method["id"], "$alt" in query)
    return [Call(method["id"], values, body)]


def check_reply(call, reply):
    api = call.method.partition(".")[0]
    method = next(method for *_, method in _routes(api) if method["id"] == call.method)
    check_value(api, method["response"], reply, f"the reply to {call.method}")


def _parts(body, content_type):
    body = body.encode() if isinstance(body, str) else bytes(body)
    message = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    return [part.get_payload(decode=True) for part in message.get_payload()]


def _check_batch(api, parts):
    if not 0 < len(parts) <= 100:
        raise Invalid(f"a batch of {len(parts)} calls")
    calls = []
    for part in parts:
        head, body = [*re.split(rb"\r?\n\r?\n", part, maxsplit=1), b""][:2]
        verb, url, _ = head.decode().split(maxsplit=2)
        calls += check_request(api, verb, url, body.strip())
    return calls


def _check_parameter(schema, text, where, numbered_enums):
    if "enum" in schema:
        is_valid = text in schema["enum"] or (numbered_enums and text.isdecimal())
    elif schema["type"] == "integer" or "int" in schema.get("format", ""):
        is_valid = re.fullmatch(r"-?\d+", text)
    else:
        is_valid = schema["type"] != "boolean" or text.lower() in ("true", "false")
    if not is_valid:
        raise Invalid(f"{where} cannot be {text!r}")


def check_value(api, schema, value, where, numbered_enums=False):
    """Google's generated clients send an enum's number, and their own types have checked it."""
    schema = _document(api)["schemas"][schema["$ref"]] if "$ref" in schema else schema
    kind = schema["type"]
    if value is None or kind == "any" or (numbered_enums and "enum" in schema and isinstance(value, int)):
        return
    if "int" in schema.get("format", ""):  # JSON's mapping takes a number, or its text.
        is_valid = re.fullmatch(r"-?\d+", str(value))
    else:
        is_valid = isinstance(value, _TYPES[kind]) and value in schema.get("enum", [value])
    if not is_valid:
        raise Invalid(f"{where} cannot be {value!r}")
    if kind == "array":
        for item in value:
            check_value(api, schema["items"], item, f"{where}[]", numbered_enums)
    for name, item in value.items() if kind == "object" else ():
        if not (field := schema.get("properties", {}).get(name) or schema.get("additionalProperties")):
            raise Invalid(f"{where} has no field {name}")
        check_value(api, field, item, f"{where}.{name}", numbered_enums)


def _api_at(url):
    _, host, path, *_ = urlsplit(url)
    emulators = {os.environ.get(f"{api.upper()}_EMULATOR_HOST"): api for api in ("storage", "bigquery")}
    return emulators.get(f"http://{host}") or ("dataflow" if path.startswith("/v1b3/") else None)


@pytest.fixture(autouse=True)
def _check_every_test_of_the_emulators(request):
    if "gcs_emulator" in request.fixturenames:
        request.getfixturevalue("checked_requests")


@pytest.fixture
def checked_requests(monkeypatch):
    """The calls made so far to Cloud Storage, BigQuery and Dataflow. An invalid one fails the test."""
    calls, problems = [], []
    send, request = requests.adapters.HTTPAdapter.send, httplib2.Http.request

    def check(verb, url, body, headers):
        headers = requests.structures.CaseInsensitiveDict(headers or {})
        kind = headers.get("content-type", "")
        try:
            if api := _api_at(url):
                body = gzip.decompress(body) if headers.get("content-encoding") == "gzip" else body
                calls.extend(
                    check_request(api, verb, url, body, kind.decode() if type(kind) is bytes else kind)
                )
        except Invalid as problem:  # Raised here, it might be retried or swallowed.
            problems.append(str(problem))

    def checked_send(self, prepared, *arguments, **more):
        check(prepared.method, prepared.url, prepared.body, prepared.headers)
        return send(self, prepared, *arguments, **more)

    def checked_request(self, uri, method="GET", body=None, headers=None, *arguments, **more):
        check(method, uri, body, headers)
        return request(self, uri, method, body, headers, *arguments, **more)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", checked_send)
    monkeypatch.setattr(httplib2.Http, "request", checked_request)
    yield calls
    assert problems == []
