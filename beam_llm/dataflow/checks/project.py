"""What a job needs of its project, and the look-ups and commands that the checks share."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

from google.api_core import exceptions
from google.auth.exceptions import RefreshError
from google.auth.transport.requests import AuthorizedSession

from beam_llm.core.findings import Finding
from beam_llm.dataflow.service import Service

YOUR_ACCOUNT = '"$(gcloud config get account)"'
_CALL_SECS = 15


@dataclass(frozen=True)
class Project:
    service: Service
    credentials: Any
    options: Mapping[str, Any]
    """Beam's, with the derived ones."""
    buckets: Sequence[str]
    """Those that the job writes to."""
    secrets: Sequence[str]
    reads_bigquery: bool
    writes_bigquery: bool
    needs_internet: bool
    launcher_image: str | None = None
    """That of the template through which the job is launched."""

    @property
    def id(self) -> str:
        return self.service.project

    @property
    def zone(self) -> str | None:
        return self.options.get("worker_zone") or self.options.get("zone")

    @property
    def region(self) -> str:
        """The workers' region, which need not be the job's."""
        if self.zone:
            return self.zone.rpartition("-")[0] or self.zone
        return self.options.get("worker_region") or self.service.region

    @cached_property
    def worker_account(self) -> str:
        return self.options.get("service_account_email") or self.compute("")["defaultServiceAccount"]

    def call(self, url: str, body: Any = None, accept: str = "application/json", **query: Any) -> Any:
        """A GET, or with a `body` a POST. It is not retried, since a check that fails only warns."""
        with AuthorizedSession(self.credentials) as session:
            method, headers = "POST" if body else "GET", {"Accept": accept}
            response = session.request(
                method, url, params=query, json=body, headers=headers, timeout=_CALL_SECS
            )
        if not response.ok:
            raise exceptions.from_http_response(response)
        return response.json()

    def api(self, name: str, path: str, body: Any = None, **query: Any) -> Any:
        return self.call(f"https://{name}.googleapis.com/{quote(path, safe='/:@')}", body, **query)

    def compute(self, path: str, project: str | None = None, **query: Any) -> Any:
        return self.api("compute", f"compute/v1/projects/{project or self.id}/{path}".rstrip("/"), **query)

    def gcloud(self, command: str, *arguments: str, **flags: Any) -> str:
        """A command in which the arguments and flags are quoted for a shell."""
        flags = {"project": self.id, **flags}
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return f"gcloud {command} {shlex.join([*arguments, *words])}"

    def grant(self, role: str, account: str | None, kind: str, resource: str, **flags: Any) -> str:
        """The command that gives a role to a service account, or with none to whoever launches."""
        account = account or getattr(self.credentials, "service_account_email", "")
        member = shlex.quote(f"serviceAccount:{account}") if "@" in account else f"user:{YOUR_ACCOUNT}"
        if kind == "projects":
            flags["condition"] = None  # Or gcloud asks for one.
        command = self.gcloud(f"{kind} add-iam-policy-binding", resource, role=f"roles/{role}", **flags)
        return f"{command} --member={member}"

    def unchecked(self, subject: str, error: Exception) -> Finding:
        if isinstance(error, RefreshError | exceptions.Unauthorized):
            found = "your credentials are refused, or have expired"
            return Finding("Google Cloud", found, "gcloud auth application-default login", True, False)
        cause, cure = f"{type(error).__name__}: {error}", None
        if isinstance(error, exceptions.GoogleAPICallError):
            cause = f"{error.code:d} {error.message.partition(': ')[2]}"  # It begins with the request.
            for detail in error.details:
                if detail.get("reason") == "SERVICE_DISABLED" and (about := detail.get("metadata")):
                    consumer = about.get("consumer", self.id).removeprefix("projects/")
                    cure = self.gcloud("services enable", about.get("service", ""), project=consumer)
        return Finding(subject, f"not checked: {cause}", cure, is_certain=False)
