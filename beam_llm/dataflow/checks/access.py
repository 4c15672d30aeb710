"""Checks of APIs and roles. Each role is tested by a permission, so custom and inherited roles count."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from google.api_core.exceptions import BadRequest, Forbidden, NotFound

from beam_llm.core.findings import Finding
from beam_llm.dataflow.checks.image import image_in
from beam_llm.dataflow.checks.project import Project

_REPOSITORY = re.compile(
    r"(?P<location>[a-z0-9-]+)-docker\.pkg\.dev/(?P<project>[a-z0-9-]+)/(?P<name>[^/]+)/"
)
_OBJECTS = [f"storage.objects.{verb}" for verb in ("get", "list", "create", "delete")]


class _Grant(NamedTuple):
    """A role, the permission that stands for it, and a resource as IAM and as gcloud name it."""

    role: str
    permission: str
    full_name: str
    kind: str
    resource: str
    flags: Mapping[str, Any] = {}


def apis(project: Project) -> Iterator[Finding]:
    names = ["dataflow", "compute", *(["bigquery"] * (project.reads_bigquery or project.writes_bigquery))]
    wanted = [f"projects/{project.id}/services/{name}.googleapis.com" for name in names]
    found = project.api("serviceusage", f"v1/projects/{project.id}/services:batchGet", names=wanted)
    if off := [each["name"].rpartition("/")[2] for each in found["services"] if each["state"] == "DISABLED"]:
        yield Finding("APIs", f"not enabled: {', '.join(off)}", project.gcloud("services enable", *off), True)
    else:
        yield Finding("APIs", ", ".join(names))


def launch_roles(project: Project) -> Iterator[Finding]:
    yield from _project_roles(project, "your roles", {"dataflow.jobs.create": "dataflow.developer"})
    if not (account := project.options.get("service_account_email")):
        return
    path, body = f"v1/projects/-/serviceAccounts/{account}", {"permissions": ["iam.serviceAccounts.actAs"]}
    try:
        may_act = project.api("iam", f"{path}:testIamPermissions", body).get("permissions")
    except NotFound:
        cure = project.gcloud("iam service-accounts create", account.partition("@")[0])
        yield Finding("your roles", f"the workers' account {account} does not exist", cure, is_fault=True)
        return
    if not may_act:
        cure = project.grant("iam.serviceAccountUser", None, "iam service-accounts", account)
        yield Finding("your roles", f"you may not run jobs as {account}", cure, is_fault=True)


def bigquery_roles(project: Project) -> Iterator[Finding]:
    roles = _bigquery_roles(project)
    if project.writes_bigquery and not project.options.get("streaming"):
        roles["bigquery.jobs.get"] = "bigquery.resourceViewer"  # To resume, or to use a run_id.
    if roles:
        yield from _project_roles(project, "BigQuery", roles)


def _bigquery_roles(project: Project) -> dict[str, str]:
    roles = {}
    if project.reads_bigquery:
        roles["bigquery.readsessions.create"] = "bigquery.readSessionUser"
    if project.writes_bigquery and not project.options.get("streaming"):
        roles["bigquery.jobs.create"] = "bigquery.jobUser"
    return roles


def _project_roles(project: Project, subject: str, roles: Mapping[str, str]) -> Iterator[Finding]:
    path, body = f"v1/projects/{project.id}:testIamPermissions", {"permissions": list(roles)}
    held = project.api("cloudresourcemanager", path, body).get("permissions", ())
    for permission, role in roles.items():
        if permission in held:
            yield Finding(subject, f"you have {permission}")
        else:
            cure = project.grant(role, None, "projects", project.id)
            yield Finding(subject, f"you lack {permission}", cure, is_fault=True)


def buckets(project: Project) -> Iterator[Finding]:
    for name in project.buckets:
        bucket = f"gs://{name}"
        try:
            held = project.api("storage", f"storage/v1/b/{name}/iam/testPermissions", permissions=_OBJECTS)
        except NotFound:
            cure = project.gcloud("storage buckets create", bucket, location=project.region)
            yield Finding("bucket", f"{bucket} does not exist", cure, is_fault=True)
            continue
        if lacking := [each for each in _OBJECTS if each not in held.get("permissions", ())]:
            cure = project.grant("storage.objectAdmin", None, "storage buckets", bucket)
            yield Finding("bucket", f"you lack {', '.join(lacking)} on {bucket}", cure, is_fault=True)
        else:
            yield Finding("bucket", f"you can write to {bucket}")


def secrets(project: Project) -> Iterator[Finding]:
    for secret in project.secrets:
        _, owner, _, name, *version = secret.split("/")
        try:
            project.api("secretmanager", f"v1/{secret}{'' if version else '/versions/latest'}:access")
        except (NotFound, BadRequest):  # The second, for a version that is disabled or destroyed.
            create, add = (
                project.gcloud(f"secrets {verb}", name, project=owner) for verb in ("create", "versions add")
            )
            found = f"{secret} does not exist, or has no such enabled version"
            yield Finding("secrets", found, f"{create}; {add} --data-file=-", is_fault=True)
        except Forbidden as error:
            unchecked = project.unchecked("secrets", error)
            grant = project.grant("secretmanager.secretAccessor", None, "secrets", name, project=owner)
            yield Finding("secrets", unchecked.found, unchecked.cure or grant, is_certain=False)
        else:
            yield Finding("secrets", f"you can read {secret}")


def worker_roles(project: Project) -> Iterator[Finding]:
    account = project.worker_account
    for grant in _worker_grants(project):
        question = {"principal": account, "fullResourceName": grant.full_name, "permission": grant.permission}
        answer = project.api("policytroubleshooter", "v1/iam:troubleshoot", {"accessTuple": question})
        what = f"{grant.permission} on {grant.resource}"
        cure = project.grant(grant.role, account, grant.kind, grant.resource, **grant.flags)
        if answer.get("access") == "GRANTED":
            yield Finding("worker roles", f"{account} has {what}")
        elif answer.get("access") == "NOT_GRANTED" and not answer.get("errors"):
            # Below a project, access may come by ways that Policy Troubleshooter does not see, such as ACLs.
            yield Finding("worker roles", f"{account} lacks {what}", cure, True, grant.kind == "projects")
        else:
            found = f"not checked: you cannot see every policy that may give {account} {what}"
            yield Finding("worker roles", found, cure, is_certain=False)


def _worker_grants(project: Project) -> Iterator[_Grant]:
    roles = {"dataflow.workItems.lease": "dataflow.worker", **_bigquery_roles(project)}
    if project.launcher_image and project.options.get("update"):
        roles["dataflow.jobs.list"] = "dataflow.viewer"  # The launcher looks for the job to replace.
    full_name = f"//cloudresourcemanager.googleapis.com/projects/{project.id}"
    for permission, role in roles.items():
        yield _Grant(role, permission, full_name, "projects", project.id)
    for name in project.buckets:
        full_name = f"//storage.googleapis.com/projects/_/buckets/{name}"
        yield _Grant(
            "storage.objectAdmin", "storage.objects.delete", full_name, "storage buckets", f"gs://{name}"
        )
    if found := _REPOSITORY.match(project.launcher_image or image_in(project.options) or ""):
        yield _Grant(
            "artifactregistry.reader",
            "artifactregistry.repositories.downloadArtifacts",
            found.expand(r"//artifactregistry.googleapis.com/projects/\2/locations/\1/repositories/\3"),
            "artifacts repositories",
            found["name"],
            {"project": found["project"], "location": found["location"]},
        )
    for secret in project.secrets:
        _, owner, _, name, *_ = secret.split("/")
        full_name = f"//secretmanager.googleapis.com/projects/{owner}/secrets/{name}"
        role, permission = "secretmanager.secretAccessor", "secretmanager.versions.access"
        yield _Grant(role, permission, full_name, "secrets", name, {"project": owner})
