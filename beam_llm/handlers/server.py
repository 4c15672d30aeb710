"""The `model` that a handler's methods are given."""

import itertools
from urllib.parse import urlsplit

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.request import encode
from beam_llm.engine.client import engine_for
from beam_llm.engine.managed import ManagedServers
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import ROUTES, Call


class ModelServer:
    """Has the methods of Beam's own, for a subclass that calls vLLM with a client of its own."""

    def __init__(self, spec: EngineSpec, api: str) -> None:
        self._spec, self._route = spec, ROUTES[api]
        self._turns = itertools.count()

    def get_server_port(self) -> int:
        """The port of a server on this machine, once it is ready. Replicas take turns."""
        urls = self._spec.options.endpoint or ()
        for url in map(urlsplit, urls):
            if (url.scheme, url.path) != ("http", "/v1") or url.hostname not in ("localhost", "127.0.0.1"):
                raise ConfigurationError(
                    f"get_server_port() is for a server at http://localhost:PORT/v1, and endpoint is "
                    f"{url.geturl()}. Give your client that URL, or call super().run_inference()."
                )
        servers = engine_for(self._spec).servers
        replica = next(self._turns) % servers.count
        base_url = servers.current_url(replica) if isinstance(servers, ManagedServers) else urls[replica]
        return urlsplit(base_url).port or 80

    def check_connectivity(self, retries: int = 3, timeout_secs: float = 600) -> None:
        """Restarts a managed server that has crashed. Raises `EngineError` if none answers.

        The engine's options stand in for `retries`.
        """
        body = encode({**self._route.probe, "model": self._spec.options.model_name})
        engine_for(self._spec).send_to_each(Call(self._route, body, timeout=timeout_secs))
