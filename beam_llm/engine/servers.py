"""Where requests go: the interface, and servers that someone else runs."""

import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from beam_llm.core.errors import ConfigurationError, EngineError, did_you_mean
from beam_llm.engine.api_key import ApiKey, KeyMask
from beam_llm.engine.sharing import Seat


class Address(NamedTuple):
    base_url: str
    token: str = ""
    """Tells one life of a managed server from the next."""


class Requeue(Exception):
    """The request should wait again, and this replica be given at most `window` at a time."""

    def __init__(self, why: str, window: int = 0) -> None:
        super().__init__(why)
        self.window = window


class Servers:
    """The replicas that serve one model. As it stands, running servers at fixed URLs."""

    managed = False
    max_in_flight = 256
    seat: Seat | None = None
    """Through which the machine's processes share the servers."""

    def __init__(self, urls: Sequence[str] = (), secret: str | None = None) -> None:
        self._urls = urls
        self.count = len(urls)
        self.ready = dict(enumerate(map(Address, urls)))
        """Where each replica is, of those that are known to be up."""
        self._keys = [ApiKey(url, secret) for url in urls]

    @property
    def notes(self) -> tuple[str, ...]:
        """What the job's report should say of the servers."""
        return tuple(key.note for key in self._keys if key.note)

    @property
    def description(self) -> str:
        """What does the work, in words."""
        return f"the server{'s' * (self.count > 1)} at {', '.join(self._urls)}"

    def key_of(self, replica: int) -> ApiKey:
        return self._keys[replica] if self._keys else ApiKey()

    def start(self) -> None:
        """Starts the servers if they are ours, without waiting for them."""

    async def address(self, replica: int) -> Address:
        """Where the replica is, once it is ready. Raises `Requeue` if only the others can serve for now."""
        return self.ready[replica]

    def name_of(self, replica: int) -> str:
        return self._urls[replica] if self._urls else f"Replica {replica}"

    def is_replaced(self, replica: int, address: Address) -> bool:
        """Whether the server that was at `address` is known to have ended."""
        return False

    def restart(self, replica: int, address: Address) -> None:
        raise NotImplementedError("only managed servers can be restarted")

    @asynccontextmanager
    async def isolation(self, replica: int) -> AsyncIterator[None]:
        """Held by one suspect request at a time, on the whole machine."""
        yield

    def close(self) -> None:
        """Lets go of the servers."""


def describe_model(url: str, model_name: str, secret: str | None = None) -> dict[str, Any]:
    """What the server at `url` says of the model. Empty if it is up but gives no list of models."""
    key = ApiKey(url, secret)
    try:
        served = {str(model["id"]): model for model in json.loads(_get(f"{url}/models", key))["data"]}
    except urllib.error.HTTPError as error:
        if error.code in (401, 403):
            raise key.refused(url, error.code) from None
        # Taking this for "no list" would change the model's identity, and with it every fingerprint.
        if error.code == 429 or (error.code >= 500 and error.code != 501):
            raise EngineError(f"{url} is not ready (HTTP {error.code}). Try again when it is.") from None
        return {}
    except (OSError, http.client.HTTPException) as error:
        reason = KeyMask(key.headers).message(str(getattr(error, "reason", error)))
        raise EngineError(
            f"{url} cannot be reached ({reason}). Start the server, or correct endpoint."
        ) from None
    except ConfigurationError:  # Which is a ValueError.
        raise
    except (ValueError, KeyError, TypeError):
        return {}
    if model_name not in served:
        raise ConfigurationError(
            f'{url} does not serve "{model_name}".{did_you_mean(model_name, served)} '
            f"(models: {', '.join(served)})"
        )
    return dict(served[model_name])


def describe_cache(url: str, secret: str | None = None) -> dict[str, str]:
    """The settings of vLLM's cache, from its metrics. Empty if the server at `url` gives none."""
    try:
        metrics = _get(f"{url.removesuffix('/v1')}/metrics", ApiKey(url, secret))
    except (OSError, http.client.HTTPException):
        return {}
    line = re.search(r"^vllm:cache_config_info\{(.*)\}", metrics.decode(errors="replace"), re.MULTILINE)
    return dict(re.findall(r'(\w+)="([^"]*)"', line[1])) if line else {}


def _get(url: str, key: ApiKey) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects())
    try:
        with direct.open(urllib.request.Request(url, headers=key.headers), timeout=30) as reply:
            return KeyMask(key.headers).data(reply.read())
    except urllib.error.HTTPError as error:
        error.close()
        if error.code != 401 or key.value or not key.fall_back():
            raise
    return _get(url, key)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None
