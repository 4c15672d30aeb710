"""Read-only checks of a Google Cloud project, which `beam-llm doctor` and a launch share."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.findings import Finding
from beam_llm.dataflow.checks import access, compute, image
from beam_llm.dataflow.checks.project import Project

Check = Callable[[Project], Iterable[Finding]]

FOR_WORKERS: dict[str, Check] = {
    "APIs": access.apis,
    "worker roles": access.worker_roles,
    "secrets": access.secrets,
    "image": image.worker_image,
    "GPU": compute.gpu,
    "GPU quota": compute.quota,
    "network": compute.network,
}
FOR_LAUNCH: dict[str, Check] = {"your roles": access.launch_roles, **FOR_WORKERS}
# A launch has no need of these two, since it uses the data itself.
ALL: dict[str, Check] = {**FOR_LAUNCH, "bucket": access.buckets, "BigQuery": access.bigquery_roles}


def examine(project: Project, checks: Mapping[str, Check]) -> list[Finding]:
    def run(subject: str) -> list[Finding]:
        found: list[Finding] = []
        try:
            found.extend(checks[subject](project))
        except Exception as error:  # Not even a reply of an unforeseen shape may stop a launch.
            found.append(project.unchecked(subject, error))
        return found

    with ThreadPoolExecutor(len(checks)) as pool:
        findings = [finding for found in pool.map(run, checks) for finding in found]
    return list(dict.fromkeys(findings))


def enforce(project: Project, checks: Mapping[str, Check]) -> None:
    """Raises `ConfigurationError` for what is certain to fail the job, and warns of the rest."""
    faults, unchecked = [], []
    for finding in examine(project, checks):
        text = f"{finding.subject}: {finding.found}" + (f"\n  $ {finding.cure}" if finding.cure else "")
        if finding.is_fault and finding.is_certain:
            faults.append(text)
        elif not (finding.is_fault or finding.is_certain):
            unchecked.append(finding.subject)
        elif finding.cure:
            progress.warn(text)
    if faults:
        raise ConfigurationError("\n".join(faults))
    if unchecked:
        progress.warn(
            f"Could not check: {', '.join(dict.fromkeys(unchecked))}. "
            "`beam-llm doctor` with this job's flags says why."
        )
