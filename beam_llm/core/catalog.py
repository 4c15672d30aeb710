"""Unity Catalog: which names are its, and its REST API. The token is read from the environment each time."""

import os
import re
from typing import Any
from urllib.parse import quote, urlsplit

from beam_llm.core.errors import ConfigurationError

SCHEME = "uc://"
_PART = r"[\w-]+|`[\w-]+`"
_NAME = re.compile(rf"(?:{_PART})(?:\.(?:{_PART})){{2}}")
_TIMEOUT_SECS = 60
_RETRIES = 4


def catalog_name(text: str) -> str | None:
    """`catalog.schema.name`, if that is what `text` means."""
    name = text.removeprefix(SCHEME)
    if text.startswith(SCHEME):
        if not _NAME.fullmatch(name):
            raise ConfigurationError(f'"{text}" is not {SCHEME}catalog.schema.name.')
    elif not (os.environ.get("DATABRICKS_HOST") and _NAME.fullmatch(name)) or os.path.lexists(text):
        return None
    return name.replace("`", "")


def host() -> str:
    if not (given := os.environ.get("DATABRICKS_HOST", "").strip()):
        raise ConfigurationError("no Unity Catalog is configured. Set DATABRICKS_HOST and DATABRICKS_TOKEN.")
    # As it is copied from a browser, it may have a path and a query.
    parts = urlsplit(given if "://" in given else f"https://{given}")
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def has_credentials() -> bool:
    return any(map(os.environ.get, ("DATABRICKS_TOKEN", "DATABRICKS_CLIENT_SECRET")))


def get(kind: str, name: str) -> dict[str, Any] | None:
    """One of the `catalogs`, `schemas`, `tables` or `models`, or None if there is none of that name."""
    reply = _call("GET", f"{kind}/{quote(name)}")
    return None if reply.status_code == 404 else _body(reply, f"look up {name}")


def create_table(table: dict[str, Any]) -> None:
    _body(_call("POST", "tables", json=table), f"register {table['name']}")


def _call(method: str, path: str, **more: Any) -> Any:
    token = os.environ.get("DATABRICKS_TOKEN", "").strip()
    if not token and (secret := os.environ.get("DATABRICKS_CLIENT_SECRET")):
        grant = {"grant_type": "client_credentials", "scope": "all-apis"}
        principal = (os.environ.get("DATABRICKS_CLIENT_ID", ""), secret)
        token = _body(_send("POST", "oidc/v1/token", data=grant, auth=principal), "sign in")["access_token"]
    # An HTTP library would quote a malformed header, token and all, in its error.
    if not re.fullmatch(r"[!-~]*", token):
        raise ConfigurationError("DATABRICKS_TOKEN must hold the token alone, as plain text.")

    def authorize(request: Any) -> Any:  # As a header, it would be replaced by an entry in ~/.netrc.
        request.headers.update({"Authorization": f"Bearer {token}"} if token else {})
        return request

    return _send(method, f"api/2.1/unity-catalog/{path}", auth=authorize, **more)


def _send(method: str, path: str, **more: Any) -> Any:
    import requests
    from requests.adapters import HTTPAdapter, Retry

    retry = Retry(
        _RETRIES,
        backoff_factor=0.25,
        status_forcelist=(429, 502, 503, 504),
        allowed_methods=None,
        raise_on_status=False,
    )
    with requests.Session() as session:
        session.mount(host(), HTTPAdapter(max_retries=retry))
        try:
            return session.request(method, f"{host()}/{path}", timeout=_TIMEOUT_SECS, **more)
        except requests.RequestException as error:
            raise ConfigurationError(
                f"cannot reach Unity Catalog at {host()} ({type(error).__name__}). Check DATABRICKS_HOST."
            ) from None


def _body(reply: Any, action: str) -> dict[str, Any]:
    try:
        body = reply.json()
    except ValueError:
        body = None
    if reply.ok and isinstance(body, dict):
        return body
    said = str(body.get("message", reply.reason))[:500] if isinstance(body, dict) else "the reply is not JSON"
    raise ConfigurationError(
        f"cannot {action} in Unity Catalog at {host()} (HTTP {reply.status_code}: {said}). "
        "Check DATABRICKS_HOST, DATABRICKS_TOKEN and that account's privileges."
    )
