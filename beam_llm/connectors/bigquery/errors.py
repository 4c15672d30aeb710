"""Turns Google's errors at launch into ours."""

import contextlib
from collections.abc import Iterator

from google.api_core.exceptions import GoogleAPICallError, GoogleAPIError
from google.auth.exceptions import GoogleAuthError

from beam_llm.core.errors import ConfigurationError

_CURES = {
    401: "Sign in again with `gcloud auth application-default login`.",
    403: "Check the account's roles, and that --project names a project in which it may run jobs.",
    404: "Check the name. A dataset is never created for you.",
}
# By the permission that a refusal names.
_ROLES = {
    "bigquery.jobs.create": "bigquery.jobUser",
    "bigquery.jobs.get": "bigquery.resourceViewer",  # The workers' account made the commit's job.
    "bigquery.readsessions.create": "bigquery.readSessionUser",
}


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Raises a `ConfigurationError` that reads "cannot `action`: cause. Cure."."""
    try:
        yield
    except GoogleAuthError as error:
        raise ConfigurationError(
            f"cannot {action}: {error} Sign in with `gcloud auth application-default login`."
        ) from error
    except GoogleAPICallError as error:
        # `message` leads with the request's URL; the service's own words are in `errors`.
        details = [detail.get("message") for detail in error.errors if isinstance(detail, dict)]
        cause = str(next(filter(None, details), error.message)).rstrip(".")
        cure = _CURES.get(error.code or 0, "")
        if role := next((role for permission, role in _ROLES.items() if permission in cause), None):
            cure = f"Grant this account roles/{role} on the project that --project names."
        raise ConfigurationError(f"cannot {action}: {cause}. {cure}".strip()) from error
    except (GoogleAPIError, OSError) as error:
        raise ConfigurationError(f"cannot {action}: {error}") from error
