"""Checks of the workers' GPUs and network, against Compute Engine."""

import re
from collections.abc import Iterator

from google.api_core.exceptions import NotFound

from beam_llm.core.findings import Finding
from beam_llm.dataflow.checks.project import YOUR_ACCOUNT, Project
from beam_llm.dataflow.workers import accelerator_fields

_SUBNETWORK = re.compile(
    r"(?:(?:.*/)?projects/(?P<project>[\w.:-]+)/)?regions/(?P<region>[\w-]+)/subnetworks/(?P<name>[\w-]+)"
)


def gpu(project: Project) -> Iterator[Finding]:
    if not (kind := accelerator_fields(project.options).get("type")):
        return
    zones, token = [], None
    while True:
        page = project.compute("aggregated/acceleratorTypes", filter=f'name = "{kind}"', pageToken=token)
        scopes = page.get("items", {}).items()
        zones += [scope.removeprefix("zones/") for scope, found in scopes if found.get("acceleratorTypes")]
        if not (token := page.get("nextPageToken")):
            break
    here = sorted(zone for zone in zones if zone.rpartition("-")[0] == project.region)
    if here and project.zone in (None, *here):
        yield Finding("GPU", f"{kind} is in {', '.join(here)}")
        return
    others = ", ".join(here or sorted({zone.rpartition("-")[0] for zone in zones})) or "none"
    found = f"{project.zone or project.region} has no {kind}. These do: {others}"
    cure = project.gcloud("compute accelerator-types list", filter=f"zone:{project.region}")
    yield Finding("GPU", found, cure, is_fault=True)


def quota(project: Project) -> Iterator[Finding]:
    if not (accelerator := accelerator_fields(project.options)):
        return
    needed = int(accelerator["count"]) * project.options["num_workers"]
    model = accelerator.get("type", "").removeprefix("nvidia-").removeprefix("tesla-")
    metric = f"NVIDIA_{model.upper().replace('-', '_')}_GPUS"
    # Flex-start takes the usual quota in a project that has no preemptible one.
    metrics = [metric, *([f"PREEMPTIBLE_{metric}"] if "provisioning_model" in accelerator else [])]
    quotas = project.compute(f"regions/{project.region}").get("quotas", ())
    if regional := [each for each in quotas if each["metric"] in metrics]:
        yield _quota(project, max(regional, key=lambda each: each["limit"]), needed, project.region)
    else:
        cure = project.gcloud("beta quotas info list", service="compute.googleapis.com", filter="quotaId:GPU")
        yield Finding("GPU quota", f"not checked: Compute Engine does not list {metric}", cure, False, False)
    for each in project.compute("").get("quotas", ()):
        if each["metric"] == "GPUS_ALL_REGIONS":
            yield _quota(project, each, needed, None)


def _quota(project: Project, quota: dict, needed: int, region: str | None) -> Finding:
    """Only the limit can be a fault. What is in use may be the job's own reservation, or about to end."""
    limit, used = int(quota["limit"]), int(quota.get("usage", 0))
    where = f" in {region}" if region else ""
    found = f"{quota['metric']}{where}: the job needs {needed}, and {used} of {limit} are in use"
    if limit < 0 or needed + used <= limit:
        return Finding("GPU quota", found)
    cure = project.gcloud(
        "beta quotas preferences create",
        service="compute.googleapis.com",
        quota_id=f"{quota['metric'].replace('_', '-')}-per-project{'-region' if region else ''}",
        **({"dimensions": f"region={region}"} if region else {}),
        preferred_value=needed + used,
        justification="LLM inference on Dataflow",
    )
    return Finding("GPU quota", found, f"{cure} --email={YOUR_ACCOUNT}", is_fault=needed > limit)


def network(project: Project) -> Iterator[Finding]:
    listing = project.gcloud("compute networks subnets list-usable")
    path = project.options.get("subnetwork")
    try:
        if not path:
            name = (project.options.get("network") or "default").rpartition("/")[2]
            paths = project.compute(f"global/networks/{name}").get("subnetworks", ())
            if not (path := next((each for each in paths if f"/regions/{project.region}/" in each), None)):
                found = f"the network {name} has no subnetwork in {project.region}. Give --subnetwork"
                yield Finding("network", found, listing, is_fault=True)
                return
        if not (parts := _SUBNETWORK.fullmatch(path)) or parts["region"] != project.region:
            found = f"{path} is not regions/{project.region}/subnetworks/NAME, or a URL that ends so"
            yield Finding("network", found, listing, is_fault=True)
            return
        host = parts["project"] or project.id
        subnetwork = project.compute(f"regions/{project.region}/subnetworks/{parts['name']}", host)
    except NotFound:
        found = f"{path or name} does not exist. Give --subnetwork"
        yield Finding("network", found, listing, is_fault=True)
        return
    if project.options.get("use_public_ips") is False:
        yield from _private_network(project, host, subnetwork)
    else:
        yield Finding("network", f"{subnetwork['name']}, with public addresses")


def _private_network(project: Project, host: str, subnetwork: dict) -> Iterator[Finding]:
    name, where = subnetwork["name"], {"project": host, "region": project.region}
    if subnetwork.get("privateIpGoogleAccess"):
        yield Finding("network", f"{name}, with Private Google Access")
    else:
        cure = project.gcloud(
            "compute networks subnets update --enable-private-ip-google-access", name, **where
        )
        found = f"workers have no public addresses, and {name} has no Private Google Access"
        yield Finding("network", found, cure, is_fault=True)
    if not project.needs_internet:
        return
    routers = project.compute(f"regions/{project.region}/routers", host).get("items", ())
    if not any(each.get("nats") and each["network"] == subnetwork["network"] for each in routers):
        router = project.gcloud(
            "compute routers create beam-llm", network=subnetwork["network"].rpartition("/")[2], **where
        )
        nat = "compute routers nats create beam-llm --router=beam-llm --auto-allocate-nat-external-ips"
        cure = f"{router} && {project.gcloud(f'{nat} --nat-all-subnet-ip-ranges', **where)}"
        found = (
            "the model or a table is outside Google Cloud, and there is no Cloud NAT. Add it, or use gs://"
        )
        # The network may have a proxy or another way out.
        yield Finding("network", found, cure, is_fault=True, is_certain=False)
