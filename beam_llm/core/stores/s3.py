"""Amazon S3, and the servers that have its API."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

import boto3
from apache_beam.io.aws.clients.client_options import get_client_kwargs
from apache_beam.options.pipeline_options import PipelineOptions, S3Options
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from beam_llm.core import progress
from beam_llm.core.beam_internals import file_system_options
from beam_llm.core.storage import File
from beam_llm.core.stores.base import CONNECTIONS, Buckets, having_name, in_parallel, open_by_ranges, runs_of

ERRORS = (Boto3Error, BotoCoreError, ClientError)
_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
_SPOOL_BYTES = 16 << 20
_COPY_PART_BYTES = 1 << 30
_DELETES_A_REQUEST = 1000
# 409 is for a conditional write that overlaps another, and 404 for If-Match on an object that is gone.
_CONFLICTS = (404, 409, 412)


class S3(Buckets):
    """Takes Beam's `--aws_*` and `--s3_*` options, and otherwise boto3's own configuration.

    An object's tag is its ETag.
    """

    def __init__(self) -> None:
        settings = get_client_kwargs(file_system_options() or PipelineOptions([]), S3Options)
        credentials = {name: settings.pop(name) for name in list(settings) if name.startswith("aws_")}
        self._session = boto3.Session(**credentials)
        config = Config(max_pool_connections=CONNECTIONS, retries={"mode": "standard"})
        self._client = self._session.client("s3", config=config, **settings)
        self._regions: dict[str, str] = {}

    @classmethod
    def environment(cls) -> dict[str, str]:
        return {name: os.environ[name] for name in list(os.environ) if name.startswith("AWS_")}

    def delta_options(self, url: str) -> dict[str, str]:
        """Gives delta-rs this client's server and current credentials. Never store or log the result."""
        if (credentials := self._session.get_credentials()) is None:
            raise NoCredentialsError
        key, endpoint = credentials.get_frozen_credentials(), self._client.meta.endpoint_url
        options = {
            "aws_access_key_id": key.access_key,
            "aws_secret_access_key": key.secret_key,
            "aws_session_token": key.token,
            "aws_region": self._region(_object(url)["Bucket"]),
            # Amazon's own endpoint follows from the bucket's region.
            "aws_endpoint_url": None if _AMAZON.fullmatch(endpoint) else endpoint,
            "aws_allow_http": "true" if endpoint.startswith("http://") else None,
            "aws_conditional_put": "etag",
        }
        return {name: value for name, value in options.items() if value}

    def _region(self, bucket: str) -> str:
        """boto3 follows a redirect to the bucket's region, and delta-rs does not."""
        if bucket not in self._regions:
            reply = self._client.list_objects_v2(Bucket=bucket, MaxKeys=1)["ResponseMetadata"]
            self._regions[bucket] = reply["HTTPHeaders"].get("x-amz-bucket-region")
        return self._regions[bucket] or self._client.meta.region_name

    def head(self, path: str) -> tuple[File, str] | tuple[None, None]:
        try:
            found = self._client.head_object(**_object(path))
        except ClientError as error:
            if _status(error) == 404:
                return None, None
            raise
        return _file(path, found["ContentLength"], found), found["ETag"]

    def list_files(self, prefix: str, *, recursive: bool = True, named: str = "") -> list[File]:
        bucket, start = _object(prefix).values()
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=start, **({} if recursive else {"Delimiter": "/"})
        )
        items = (item for page in pages for item in page.get("Contents", ()))
        return having_name(
            (_file(f"s3://{bucket}/{each['Key']}", each["Size"], each) for each in items), named
        )

    def has_files(self, prefix: str) -> bool:
        bucket, start = _object(prefix).values()
        return bool(self._client.list_objects_v2(Bucket=bucket, Prefix=start, MaxKeys=1).get("Contents"))

    def open(self, path: str, read_ahead: int) -> BinaryIO:
        return open_by_ranges(self, path, read_ahead, lambda span: self._get(path, Range=span))

    def read(self, path: str) -> bytes:
        return self._get(path)

    def _get(self, path: str, **more: str) -> bytes:
        return bytes(self._client.get_object(**_object(path), **more)["Body"].read())

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        """Uploads at the end, so that a bundle that fails leaves no unfinished upload to be billed for."""
        with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
            yield cast(BinaryIO, spool)
            spool.seek(0)
            self._client.upload_fileobj(spool, **_object(path))

    def write(self, path: str, data: bytes) -> None:
        self._client.put_object(**_object(path), Body=data)

    def write_if(self, path: str, data: bytes, tag: str | None) -> str | None:
        try:
            return str(self._client.put_object(**_object(path), Body=data, **_condition(tag))["ETag"])
        except ClientError as error:
            if _is_conflict(error):
                return None
            raise

    def check_writable(self, probe: str) -> None:
        """Some servers ignore a write's condition, which nothing but trying one shows."""
        self.write(probe, b"\n")
        try:
            if self.write_if(probe, b"\n", None):
                progress.warn(
                    f"The server of s3://{_object(probe)['Bucket']} ignores conditional writes, so two jobs "
                    "that commit to one output at the same time can lose rows. Run one job at a time on it."
                )
        except ClientError as error:
            raise OSError(f"commits need conditional writes, and the server refused one ({error})") from None
        finally:
            self.remove([probe])

    def copy(self, sources: Mapping[str, str]) -> None:
        in_parallel(lambda target: self._client.copy(_object(sources[target]), **_object(target)), sources)

    def copy_if(self, source: File, target: str, tag: str | None) -> bool:
        """In parts, since one copy request is limited to 5 GB and many servers ignore its condition."""
        if not source.size:
            return self.write_if(target, b"", tag) is not None
        place = _object(target)
        upload = {**place, "UploadId": self._client.create_multipart_upload(**place)["UploadId"]}

        def copy_part(start: int) -> dict[str, Any]:
            part = {"PartNumber": start // _COPY_PART_BYTES + 1}
            span = f"bytes={start}-{min(start + _COPY_PART_BYTES, source.size) - 1}"
            # S3 refuses a range of a source under 5 MB.
            ranged = {"CopySourceRange": span} if source.size > _COPY_PART_BYTES else {}
            copied = self._client.upload_part_copy(
                **upload, **part, **ranged, CopySource=_object(source.path)
            )
            return {**part, "ETag": copied["CopyPartResult"]["ETag"]}

        try:
            parts = in_parallel(copy_part, range(0, source.size, _COPY_PART_BYTES))
            self._client.complete_multipart_upload(
                **upload, MultipartUpload={"Parts": parts}, **_condition(tag)
            )
        except ClientError as error:
            self._client.abort_multipart_upload(**upload)
            if _is_conflict(error):
                return False
            raise
        return True

    def remove(self, paths: Sequence[str]) -> None:
        def delete(run: list[str]) -> None:
            bucket, keys = _object(run[0])["Bucket"], [{"Key": _object(path)["Key"]} for path in run]
            reply = self._client.delete_objects(Bucket=bucket, Delete={"Objects": keys, "Quiet": True})
            for failure in reply.get("Errors", ()):
                raise OSError(f"cannot delete s3://{bucket}/{failure['Key']}: {failure['Code']}")

        in_parallel(delete, runs_of(paths, _DELETES_A_REQUEST))


def _object(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _file(path: str, size: int, item: Mapping[str, Any]) -> File:
    # Some servers list fractions of a second, which a HEAD request cannot give.
    return File(path, size, item["LastModified"].replace(microsecond=0).timestamp())


def _condition(tag: str | None) -> dict[str, str]:
    return {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _is_conflict(error: ClientError) -> bool:
    return _status(error) in _CONFLICTS and error.response["Error"]["Code"] != "NoSuchBucket"
