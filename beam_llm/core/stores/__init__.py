"""The remote half of `storage`. Each store is imported only when it is used."""

import sys

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.storage import HUB_DATASETS
from beam_llm.core.stores.base import Buckets, Store


def store_for(url: str) -> Store:
    if url.startswith(("gs://", "s3://")):
        return buckets_for(url)
    if url.startswith(HUB_DATASETS):
        from beam_llm.core.stores.hub import HubDatasets

        return HubDatasets()
    from beam_llm.core.stores.beam import BeamStore

    return BeamStore()


def buckets_for(url: str) -> Buckets:
    """For a `gs://` or `s3://` URL."""
    if url.startswith("gs://"):
        from beam_llm.core.stores.gcs import CloudStorage

        return CloudStorage.shared()
    try:
        from beam_llm.core.stores.s3 import S3
    except ModuleNotFoundError as error:
        raise ConfigurationError(f"{url} needs boto3 ({error}). Install this package's extra `s3`.") from None
    return S3.shared()


def describe_refusal(error: Exception) -> str | None:
    """What a file system said, or None for an error that is not a file system's."""
    from apache_beam.io.filesystem import BeamIOError
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError
    from google.cloud.storage.exceptions import InvalidResponse

    if isinstance(error, BeamIOError) and error.exception_details:
        return str(next(iter(error.exception_details.values())))
    if isinstance(error, InvalidResponse):
        return f"HTTP {error.response.status_code} {error.response.reason}"
    s3_errors = getattr(sys.modules.get(f"{__name__}.s3"), "ERRORS", ())  # boto3 is an extra.
    return str(error) if isinstance(error, (OSError, GoogleAPIError, GoogleAuthError, *s3_errors)) else None
