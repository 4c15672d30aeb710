"""The Dataflow service, through Google's own client, with retries and with errors that name the cure."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import google.auth
import requests
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth import impersonated_credentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import dataflow_v1beta3 as api

from beam_llm.core.errors import ConfigurationError, JobError

RETRY_SECS = {"initial": 1.0, "maximum": 30.0, "timeout": 300.0}
_CALL_SECS = 60
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_UPDATABLE = (api.JobState.JOB_STATE_RUNNING, api.JobState.JOB_STATE_DRAINING)
_TRANSIENT = (
    exceptions.ServerError,
    exceptions.TooManyRequests,
    requests.ConnectionError,
    requests.Timeout,
    TransportError,
)


@dataclass(frozen=True)
class Service:
    """One project's jobs in one region. Its fields are named as Beam's options are."""

    project: str
    region: str
    dataflow_endpoint: str | None = None
    impersonate_service_account: str | None = None

    @classmethod
    def of(cls, beam_options: Mapping[str, Any]) -> Self:
        given = {name: beam_options.get(name) for name in cls.__dataclass_fields__}
        given["region"] = given["region"] or os.environ.get("CLOUDSDK_COMPUTE_REGION")
        if missing := [name for name in ("project", "region") if not given[name]]:
            raise ConfigurationError(
                f"Dataflow needs {' and '.join(missing)}. Give {' and '.join(f'--{n}' for n in missing)}, "
                "or in Python, pipeline_options."
            )
        return cls(**given)  # type: ignore[arg-type]

    def sign_in(self) -> Any:
        """The credentials. Beam would go on without any, and fail later for a less clear reason."""
        with self.explained("sign in"):
            source, _ = google.auth.default(_SCOPES)
        if not self.impersonate_service_account:
            return source
        *delegates, target = self.impersonate_service_account.split(",")
        return impersonated_credentials.Credentials(source, target, _SCOPES, delegates)

    def url(self, job_id: str) -> str:
        return f"https://console.cloud.google.com/dataflow/jobs/{self.region}/{job_id}?project={self.project}"

    def job(self, job_id: str, *, whole: bool = False, is_new: bool = False) -> api.Job:
        """A job that `is_new` may not be visible yet, and is waited for."""
        view = api.JobView.JOB_VIEW_ALL if whole else api.JobView.JOB_VIEW_SUMMARY
        also = (exceptions.NotFound,) if is_new else ()
        with self.explained(f"look up job {job_id}"):
            return self._jobs.get_job(self._about(job_id, view=view), **_patience(*also))

    def cancel(self, job_id: str) -> None:
        wish = api.Job(requested_state=api.JobState.JOB_STATE_CANCELLED)
        with self.explained(f"cancel job {job_id}"):
            self._jobs.update_job(self._about(job_id, job=wish), **_patience())

    def errors(self, job_id: str) -> list[str]:
        request = self._about(job_id, minimum_importance=api.JobMessageImportance.JOB_MESSAGE_ERROR)
        with self.explained(f"read the messages of job {job_id}"):
            return [each.message_text for each in self._messages.list_job_messages(request, **_patience())]

    def counters(self, job_id: str, namespace: str) -> Counter[str]:
        """Summed over steps. Work that is not yet committed counts, since a bundle can last minutes."""
        with self.explained(f"read the metrics of job {job_id}"):
            metrics = self._metrics.get_job_metrics(self._about(job_id), **_patience()).metrics
        by_step: dict[tuple[str, str | None], int] = {}
        for metric in metrics:
            name, context, value = metric.name, metric.name.context, metric.scalar
            if name.origin == "user" and context.get("namespace") == namespace and value is not None:
                key = (name.name, context.get("step"))
                by_step[key] = max(by_step.get(key, 0), int(value))
        totals: Counter[str] = Counter()
        for (counter, _), count in by_step.items():
            totals[counter] += count
        return totals

    def launch_template(self, launch: api.LaunchFlexTemplateParameter) -> str:
        """The new job's id. Active jobs have unique names, so a repeated request starts no second job."""
        request = {"project_id": self.project, "location": self.region, "launch_parameter": launch}
        failures: list[Exception] = []
        with self.explained(f"launch {launch.container_spec_gcs_path}"):
            try:
                client = self._client(api.FlexTemplatesServiceClient)
                return str(client.launch_flex_template(request, **_patience(on_error=failures.append)).job.id)
            except exceptions.Conflict:
                # A request that seemed to fail may have started the job.
                if failures and (job := self._active_job(launch.job_name)):
                    return job.id
                raise

    def check_update(self, job_name: str) -> None:
        """Refuses an update that has no job to replace, for which Beam would list jobs for ever."""
        with self.explained(f"find the job {job_name} to update", role="dataflow.viewer"):
            job = self._active_job(job_name)
        if job is None or job.current_state not in _UPDATABLE:
            raise ConfigurationError(
                f'update: no job named "{job_name}" is running in project {self.project}, region '
                f"{self.region}. Check job_name, or leave update out to start a new job."
            )

    @contextmanager
    def explained(self, action: str, role: str = "dataflow.developer") -> Iterator[None]:
        """Turns Google's errors into ours."""
        start = f"cannot {action} (project {self.project}, region {self.region})"
        try:
            yield
        except (exceptions.RetryError, *_TRANSIENT) as error:
            cause = error.cause if isinstance(error, exceptions.RetryError) else error
            raise JobError(
                f"{start}: Dataflow keeps failing ({cause}). A job that has started goes on. Try again later."
            ) from None
        except (GoogleAuthError, exceptions.Unauthorized) as error:
            raise ConfigurationError(
                f"{start}: {error} Run `gcloud auth application-default login`."
            ) from None
        except exceptions.ClientError as error:
            cures = {
                403: f"Enable dataflow.googleapis.com, and grant this account roles/{role}.",
                404: "Check the name, the project and the region.",
                409: "Choose another job_name.",
            }
            raise ConfigurationError(
                f"{start}: {error.message} {cures.get(error.code or 0, '')}".strip()
            ) from None

    def _active_job(self, name: str) -> api.Job | None:
        request = {"project_id": self.project, "location": self.region, "filter": "ACTIVE"}
        return next((job for job in self._jobs.list_jobs(request, **_patience()) if job.name == name), None)

    def _about(self, job_id: str, **more: Any) -> dict[str, Any]:
        return {"project_id": self.project, "location": self.region, "job_id": job_id, **more}

    @cached_property
    def _jobs(self) -> api.JobsV1Beta3Client:
        return self._client(api.JobsV1Beta3Client)

    @cached_property
    def _messages(self) -> api.MessagesV1Beta3Client:
        return self._client(api.MessagesV1Beta3Client)

    @cached_property
    def _metrics(self) -> api.MetricsV1Beta3Client:
        return self._client(api.MetricsV1Beta3Client)

    def _client(self, kind: Any) -> Any:
        endpoint = self.dataflow_endpoint and self.dataflow_endpoint.rstrip("/")
        return kind(credentials=self.sign_in(), transport="rest", client_options={"api_endpoint": endpoint})


def _patience(*also: type[Exception], on_error: Callable[[Exception], None] | None = None) -> dict[str, Any]:
    retry = Retry(lambda error: isinstance(error, _TRANSIENT + also), on_error=on_error, **RETRY_SECS)
    return {"retry": retry, "timeout": _CALL_SECS}
