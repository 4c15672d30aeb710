"""Runs a small real job on Dataflow, directly and through a template, and deletes all that it made.

It needs gcloud, signed in as an owner of a project that has billing and quota for one L4 GPU.
"""

import argparse
import json
import re
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from beam_llm import BeamLLMError, InferenceRun, run_inference
from beam_llm.cli.main import main as beam_llm
from beam_llm.core import storage
from beam_llm.dataflow.checks.image import own_versions

ROOT = Path(__file__).parents[1]
QUESTIONS = ROOT / "examples/data/questions.jsonl"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
APIS = ["dataflow", "compute", "logging", "storage", "iam", "policytroubleshooter"]
APIS += ["cloudresourcemanager", "artifactregistry", "cloudbuild"]
JOB_MINUTES, BUILD_MINUTES = 45, 120
POLL_SECS = 10.0
COST = f"""This builds three images, and runs two jobs on one L4 GPU each. It may take an hour or two.
The estimated cost is $1. The limits on time keep it to about $3:
  Cloud Build    at most {BUILD_MINUTES} minutes, at about $0.006 a minute
  Dataflow       2 jobs of at most {JOB_MINUTES} minutes, at about $0.95 an hour
  Storage        about 20 GB until the end, for a few cents
It then deletes its bucket, images and service account. The APIs that it enables stay enabled."""


class Check:
    def __init__(self, project: str, region: str, undo: ExitStack) -> None:
        self.project, self.region, self.undo = project, region, undo
        self.name = f"beam-llm-check-{secrets.token_hex(4)}"
        self.bucket = f"gs://{self.name}"
        self.account = f"{self.name}@{project}.iam.gserviceaccount.com"
        self.repository = f"{region}-docker.pkg.dev/{project}/{self.name}"
        self.left_over: list[str] = []
        self.beam = {
            "project": project,
            "region": region,
            "temp_location": f"{self.bucket}/temp",
            "service_account_email": self.account,
            "dataflow_service_options": f"max_workflow_runtime_walltime_seconds={JOB_MINUTES * 60}",
        }

    def run(self, model: str) -> None:
        self.set_up()
        # Before the build, so that a missing quota costs nothing.
        self.command("doctor", "--runner=DataflowRunner", "--sdk_container_image=not-built", *self.flags())
        self.build()
        self.command("stage", model, f"{self.bucket}/model")
        storage.write(f"{self.bucket}/questions.jsonl", QUESTIONS.read_bytes())
        self.job("direct", {"sdk_container_image": f"{self.repository}/worker:1"}, runner="DataflowRunner")
        template = f"{self.bucket}/batch.json"
        self.command("template", "build", "batch", template, f"--image={self.repository}/launcher-batch:1")
        self.job("template", {}, template=template)

    def set_up(self) -> None:
        self.gcloud("services enable", *(f"{api}.googleapis.com" for api in APIS))
        location, member = f"--location={self.region}", f"--member=serviceAccount:{self.account}"
        self.gcloud("iam service-accounts create", self.name)
        self.at_the_end("iam service-accounts delete", self.account)
        self.gcloud("storage buckets create", self.bucket, location, "--soft-delete-duration=0")
        self.at_the_end("storage rm --recursive", self.bucket)
        self.gcloud("artifacts repositories create", self.name, location, "--repository-format=docker")
        self.at_the_end("artifacts repositories delete", self.name, location)
        time.sleep(6 * POLL_SECS)  # A new account takes up to a minute to be seen.
        for role in ("dataflow.worker", "logging.logWriter"):
            binding = (self.project, member, f"--role=roles/{role}", "--condition=None", "--format=none")
            self.gcloud("projects add-iam-policy-binding", *binding)
            self.at_the_end("projects remove-iam-policy-binding", *binding)
        role = "--role=roles/storage.objectAdmin"
        self.gcloud("storage buckets add-iam-policy-binding", self.bucket, member, role)
        role = "--role=roles/artifactregistry.writer"
        self.gcloud("artifacts repositories add-iam-policy-binding", self.name, location, member, role)
        time.sleep(12 * POLL_SECS)  # And a new role two.

    def build(self) -> None:
        self.gcloud(
            "builds submit",
            str(ROOT),
            f"--config={ROOT / 'cloudbuild.yaml'}",
            f"--region={self.region}",
            f"--substitutions=_REPOSITORY={self.repository},_TAG=1",
            f"--service-account=projects/{self.project}/serviceAccounts/{self.account}",
            f"--gcs-source-staging-dir={self.bucket}/source",
            f"--timeout={BUILD_MINUTES}m",
        )

    def job(self, kind: str, beam: dict[str, str], **options: str) -> None:
        output = f"{self.bucket}/{kind}.jsonl"
        run = run_inference(
            f"{self.bucket}/questions.jsonl",
            f"{self.bucket}/model",
            output,
            prompt_template_file=ROOT / "examples/questions.jinja",
            max_new_tokens=40,
            pipeline_options=self.flags(**beam, job_name=f"{self.name}-{kind}"),
            **options,
        )
        self.undo.callback(self.tidy, f"beam-llm cancel {run.job_id}", lambda: _stop(run))
        print(f"The {kind} job is {run.url}", flush=True)
        run.get_result(POLL_SECS)
        rows = [json.loads(line) for line in storage.read(output).splitlines()]
        asked = sorted(json.loads(line)["question"] for line in QUESTIONS.read_text().splitlines())
        if sorted(row["question"] for row in rows if row["model_output"]) != asked:
            raise BeamLLMError(f"the {kind} job did not answer each of the {len(asked)} questions once.")
        print(f"The {kind} job answered {len(rows)} questions, as in: {rows[0]['model_output']!r}")

    def flags(self, **more: str) -> list[str]:
        return [f"--{name}={value}" for name, value in (self.beam | more).items()]

    def command(self, *words: str) -> None:
        print(f"$ beam-llm {shlex.join(words)}", flush=True)
        if beam_llm(words):
            raise BeamLLMError(f"beam-llm {words[0]} failed.")

    def gcloud(self, command: str, *arguments: str) -> None:
        words = self._words(command, *arguments)
        print(f"$ {shlex.join(words)}", flush=True)
        subprocess.run(words, check=True)

    def at_the_end(self, *words: str) -> None:
        self.undo.callback(self.tidy, shlex.join(self._words(*words)), lambda: self.gcloud(*words))

    def tidy(self, command: str, action: Callable[[], None]) -> None:
        """One step that fails must not stop the others."""
        try:
            action()
        except (BeamLLMError, subprocess.CalledProcessError, KeyboardInterrupt):
            self.left_over.append(command)

    def _words(self, command: str, *arguments: str) -> list[str]:
        return ["gcloud", *command.split(), *arguments, f"--project={self.project}", "--quiet"]


def _stop(run: InferenceRun) -> None:
    """Waits too, so that the job has stopped before its bucket and account go."""
    run.cancel()
    while not run.is_complete():
        time.sleep(POLL_SECS)


def _version_problem() -> str | None:
    pinned = dict(re.findall(r"^ARG (\w+)_VERSION=(.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    python, beam, ours = pinned["PYTHON"], pinned["BEAM"], own_versions()
    if (ours["beam-llm.python"], ours["beam-llm.beam"]) == (python, beam):
        return None
    return f"the images have Python {python} and Beam {beam}. Run `make cloud-check`, which has them too."


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--project", required=True)
    parser.add_argument("--region", default="us-central1")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--yes", action="store_true", help="Do not ask before spending.")
    parser.add_argument("--dataflow_endpoint", help="The Dataflow API's address, if it is not the usual one.")
    parsed = parser.parse_args(arguments)
    if not parsed.project:
        parser.error("name a project, as in: make cloud-check PROJECT=my-project")
    if problem := _version_problem():
        parser.error(problem)
    print(COST)
    if not parsed.yes:
        print(f"Go on in {parsed.project}? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return 1
    passed = False
    with ExitStack() as undo:
        check = Check(parsed.project, parsed.region, undo)
        if parsed.dataflow_endpoint:
            check.beam["dataflow_endpoint"] = parsed.dataflow_endpoint
        try:
            check.run(parsed.model)
            passed = True
        except (BeamLLMError, subprocess.CalledProcessError, OSError, KeyboardInterrupt) as error:
            print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
        print("Cleaning up.", flush=True)
    if check.left_over:
        print("These failed, so run them yourself:", *check.left_over, sep="\n  ", file=sys.stderr)
    print("Both jobs passed." if passed else "The check failed.")
    return 0 if passed and not check.left_over else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
