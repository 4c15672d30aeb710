"""Tokens and keys from Secret Manager. Only a secret's name ever leaves this process."""

import functools

from beam_llm.core.errors import ConfigurationError

_TIMEOUT_SECS = 60


@functools.cache
def read_token(secret: str) -> str:
    return read_secret(secret, "hf_token_secret")


def read_secret(secret: str, option: str) -> str:
    """The text of the secret that `option` names. Transient errors are let through, for the caller."""
    from google.api_core import exceptions
    from google.auth.exceptions import DefaultCredentialsError, RefreshError
    from google.cloud.secretmanager import SecretManagerServiceClient

    version = secret if "/versions/" in secret else f"{secret}/versions/latest"
    try:
        with SecretManagerServiceClient() as client:
            data = client.access_secret_version(name=version, timeout=_TIMEOUT_SECS).payload.data.strip()
    except (DefaultCredentialsError, RefreshError) as error:
        raise ConfigurationError(f"{option}: {error} Run `gcloud auth application-default login`.") from None
    except exceptions.TooManyRequests:
        raise
    except exceptions.ClientError as error:
        raise ConfigurationError(
            f"{option}: cannot read {version} ({error.message}). Check the name, and grant "
            "roles/secretmanager.secretAccessor to whoever launches the job and to the workers' account."
        ) from None
    # An HTTP library would quote a malformed header, token and all, in its error.
    if not (data and all(0x20 < byte < 0x7F for byte in data)):
        raise ConfigurationError(f"{option}: {version} must hold the token alone, as plain text.")
    return data.decode()
