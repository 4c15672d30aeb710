"""Runs gcp-storage-emulator: `python -m tests.support.gcs_emulator FOLDER PORT`.

The stock emulator speaks GCS's JSON API. delta-rs speaks the XML API, so the calls that it makes
are added here, over the same objects: list, HEAD, DELETE, and a PUT that refuses to replace.
So is `ifGenerationMatch` for uploads and copies, which it ignores.
"""

import functools
import io
import logging
import re
import sys
from datetime import UTC, datetime
from email.utils import format_datetime
from http import HTTPStatus
from http.server import HTTPServer
from urllib.parse import quote
from xml.sax.saxutils import escape

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.storage import Storage

from tests.support.lifeline import exit_when_stdin_closes

BUCKET = r"/(?P<bucket_name>[-.%\w]+)"
PAGE = 1000


def _find(request, storage):
    try:
        return storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
    except NotFound:
        return None


def _modified(resource):
    return datetime.fromisoformat(resource["updated"]).replace(tzinfo=UTC)


def _describe(resource, response):
    if resource:
        response["ETag"] = f'"{resource["md5Hash"]}"'
        response["Last-Modified"] = format_datetime(_modified(resource), usegmt=True)


def get_object(request, response, storage):
    if resource := _find(request, storage):
        headers = request._request_handler.headers
        if suffix := re.fullmatch(r"bytes=-(\d+)", headers.get("Range", "")):
            headers.replace_header("Range", f"bytes={max(0, int(resource['size']) - int(suffix[1]))}-")
    objects.download(request, response, storage)
    _describe(resource, response)


def put_object(request, response, storage):
    _ = request.data  # A client that is answered before its body is read sees a reset.
    if request.get_header("x-goog-if-generation-match") == "0" and _find(request, storage):
        response.status = HTTPStatus.PRECONDITION_FAILED
        return
    objects.xml_upload(request, response, storage)
    _describe(_find(request, storage), response)


def list_objects(request, response, storage):
    query = {name: values[0] for name, values in request.query.items()}
    try:
        files, folders = storage.get_file_list(
            request.params["bucket_name"], query.get("prefix"), query.get("delimiter")
        )
    except NotFound:
        response.status = HTTPStatus.NOT_FOUND
        return
    entries = [
        f"<Contents><Key>{escape(file['name'])}</Key><Size>{file['size']}</Size>"
        f"<LastModified>{_modified(file).isoformat()}</LastModified></Contents>"
        for file in sorted(files, key=lambda file: file["name"])
        if file["name"] > query.get("start-after", "")
    ]
    entries += [f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>" for name in folders]
    response.write_file(f"<ListBucketResult>{''.join(entries)}</ListBucketResult>", "application/xml")


def list_page(request, response, storage):
    """The stock listing has no pages and no offsets."""
    query = {name: values[0] for name, values in request.query.items()}
    try:
        files, folders = storage.get_file_list(
            request.params["bucket_name"], *map(query.get, ("prefix", "delimiter", "matchGlob"))
        )
    except NotFound:
        response.status = HTTPStatus.NOT_FOUND
        return
    start, end = query.get("pageToken") or query.get("startOffset", ""), query.get("endOffset")
    files = [file for file in files if start <= file["name"] and (end is None or file["name"] < end)]
    size = min(int(query.get("maxResults", PAGE)), PAGE)
    more = {"nextPageToken": files[size]["name"]} if len(files) > size else {}
    response.json({"kind": "storage#objects", "prefixes": folders, "items": files[:size], **more})


def conditional(handler):
    def handle(request, response, storage):
        if wanted := request.query.get("ifGenerationMatch"):
            _ = request.data
            bucket = request.params.get("dest_bucket_name") or request.params["bucket_name"]
            name = request.params.get("dest_object_id") or request.data["meta"]["name"]
            try:
                generation = storage.get_file_obj(bucket, name)["generation"]
            except NotFound:
                generation = "0"
            if generation != wanted[0]:
                response.status = HTTPStatus.PRECONDITION_FAILED
                return
        handler(request, response, storage)

    return handle


class Handler(server.RequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def end_headers(self):
        super().end_headers()
        if self.command == "HEAD":
            self.wfile = io.BytesIO()


class Objects(Storage):
    def _write_config_to_file(self):
        """The stock index is rewritten whole after every upload, and nothing here reads it."""

    def create_file(self, bucket_name, file_name, content, file_obj, *args, **kwargs):
        """The stock download link leaves the name unquoted, so a name with a % cannot be read."""
        file_obj["mediaLink"] = file_obj["mediaLink"].replace(f"/o/{file_name}", f"/o/{quote(file_name, '')}")
        super().create_file(bucket_name, file_name, content, file_obj, *args, **kwargs)


class Server(HTTPServer):
    request_queue_size = 256


def main(folder, port):
    exit_when_stdin_closes()
    logging.basicConfig(level=logging.INFO)
    for _, methods in server.HANDLERS:
        if methods.get("POST") in (objects.insert, objects.copy):
            methods["POST"] = conditional(methods["POST"])
    # The last stock route is its own, smaller, part of the XML API.
    server.HANDLERS = (
        (f"/storage/v1/b{BUCKET}/o", {"GET": list_page}),
        *server.HANDLERS[:-1],
        (f"{BUCKET}/?", {"GET": list_objects}),
        (f"{BUCKET}/(?P<object_id>.+)", {"GET": get_object, "PUT": put_object, "DELETE": objects.delete}),
    )
    Server(("127.0.0.1", int(port)), functools.partial(Handler, Objects(data_dir=folder))).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
