"""What `beam-llm doctor` and a launch see in a project, and the commands that they offer."""

import subprocess
from unittest.mock import Mock

import pytest
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import RefreshError

from beam_llm import ConfigurationError
from beam_llm.cli.main import main
from tests.dataflow.project import COMPUTE, DEFAULT_ACCOUNT, REGISTRY
from tests.dataflow.server import JOB_ID
from tests.support.google import BUCKET, PROJECT

WORKER = f"worker@{PROJECT}.iam.gserviceaccount.com"
SECRET = f"projects/{PROJECT}/secrets/token"
PRIVATE = {"use_public_ips": False}
NO_JOB = dict.fromkeys(["input_source", "model_name", "output_table"])
DENIED = {"code": 403, "message": "The caller does not have permission"}


def labels(project):
    return project.image["config"]["Labels"]


# What is wrong with the project, the job's Beam options, the finding, and a part of its cure.
FAULTS = {
    "api": (
        lambda p: p.disabled.add("dataflow.googleapis.com"),
        {},
        "not enabled: dataflow.googleapis.com",
        "gcloud services enable dataflow.googleapis.com --project=test-project",
    ),
    "own role": (
        lambda p: p.denied.add("dataflow.jobs.create"),
        {},
        "you lack dataflow.jobs.create",
        '--role=roles/dataflow.developer --condition=None --member=user:"$(gcloud config get account)"',
    ),
    "act as": (
        lambda p: p.denied.add("iam.serviceAccounts.actAs"),
        {"service_account_email": WORKER},
        f"you may not run jobs as {WORKER}",
        f"gcloud iam service-accounts add-iam-policy-binding {WORKER}",
    ),
    "no account": (
        lambda p: p.missing.add(WORKER),
        {"service_account_email": WORKER},
        f"{WORKER} does not exist",
        "gcloud iam service-accounts create worker ",
    ),
    "worker role": (
        lambda p: p.workers_access.update({"dataflow.workItems.lease": "NOT_GRANTED"}),
        {},
        f"{DEFAULT_ACCOUNT} lacks dataflow.workItems.lease",
        f"--role=roles/dataflow.worker --condition=None --member=serviceAccount:{DEFAULT_ACCOUNT}",
    ),
    "no image": (
        lambda p: p.missing.add("1"),
        {},
        "worker:1 does not exist",
        f"--substitutions=_REPOSITORY={REGISTRY}/{PROJECT}/beam-llm,_TAG=1",
    ),
    "image as a URL": (
        lambda p: None,
        {"sdk_container_image": f"https://{REGISTRY}/{PROJECT}/beam-llm/worker"},
        "is not HOST/PATH:TAG",
        "gcloud builds submit",
    ),
    "arm": (lambda p: p.image.update(architecture="arm64"), {}, "is for arm64", "gcloud builds submit"),
    "our version": (
        lambda p: labels(p).update({"beam-llm.version": "0.0.9"}),
        {},
        "has beam-llm 0.0.9",
        "gcloud builds submit",
    ),
    "Beam": (lambda p: labels(p).update({"beam-llm.beam": "2.1.0"}), {}, "Beam 2.1.0", "apache-beam==2.1.0"),
    "Python": (lambda p: labels(p).update({"beam-llm.python": "3.9"}), {}, "Python 3.9,", "--python 3.9"),
    "region": (
        lambda p: None,
        {"worker_region": "us-west9"},
        "us-west9 has no nvidia-l4. These do: europe-west4, us-central1",
        "gcloud compute accelerator-types list",
    ),
    "zone": (
        lambda p: None,
        {"worker_zone": "us-central1-f"},
        "us-central1-f has no nvidia-l4. These do: us-central1-a, us-central1-b",
        "--filter=zone:us-central1",
    ),
    "quota": (
        lambda p: p.quotas.update(NVIDIA_L4_GPUS=(2, 1)),
        {"num_workers": 2, "machine_type": "g2-standard-24"},
        "the job needs 4, and 1 of 2 are in use",
        "--quota-id=NVIDIA-L4-GPUS-per-project-region --dimensions=region=us-central1 --preferred-value=5",
    ),
    "global quota": (
        lambda p: p.quotas.update(GPUS_ALL_REGIONS=(0, 0)),
        {},
        "GPUS_ALL_REGIONS: the job needs 1",
        "--quota-id=GPUS-ALL-REGIONS-per-project --preferred-value=1",
    ),
    "no default network": (lambda p: p.missing.add("default"), {}, "default does not exist", "list-usable"),
    "bare subnetwork": (lambda p: None, {"subnetwork": "mine"}, "subnetworks/NAME", "list-usable"),
    "far subnetwork": (
        lambda p: None,
        {"subnetwork": "regions/europe-west4/subnetworks/mine"},
        "is not regions/us-central1/subnetworks/NAME",
        "list-usable",
    ),
    "private access": (
        lambda p: setattr(p, "private_access", False),
        {"subnetwork": f"{COMPUTE}-host/regions/us-central1/subnetworks/shared", **PRIVATE},
        "shared has no Private Google Access",
        "update --enable-private-ip-google-access shared --project=test-project-host --region=us-central1",
    ),
}


@pytest.fixture
def doctor(cloud, capsys):
    def run(**changes):
        status = main(["doctor", *cloud.flags(**NO_JOB | changes)])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_stops_the_launch_and_the_doctor_alike(fault, cloud, dataflow, project, doctor):
    cause, beam, found, cure = FAULTS[fault]
    cause(project)
    with pytest.raises(ConfigurationError) as refusal:
        cloud.launch(beam)
    status, printed = doctor(**beam)

    assert [text for text in (str(refusal.value), printed) if found not in text or cure not in text] == []
    assert (status, dataflow.calls, cloud.written()) == (1, [], {})


def test_a_sound_project_has_no_finding_and_the_doctor_changes_nothing(cloud, project, doctor):
    tables = {"input_query": "SELECT 1", "output_table": f"{PROJECT}:support.triage"}
    status, printed = doctor(**tables, **PRIVATE, hf_token_secret=SECRET, service_account_email=WORKER)

    assert (status, cloud.written()) == (0, {})
    assert {
        line[:21].split(maxsplit=1)[1].strip() for line in printed.splitlines() if line.startswith("ok")
    } == {
        *("your roles", "APIs", "worker roles", "secrets", "image", "GPU", "GPU quota", "network"),
        *("bucket", "BigQuery"),
    }
    assert [line for line in printed.splitlines() if not line.startswith("ok")] == []
    assert "c2VjcmV0" not in printed
    asked = {call.body["accessTuple"]["fullResourceName"] for call in project.calls if "shoot" in call.method}
    assert asked == {
        f"//cloudresourcemanager.googleapis.com/projects/{PROJECT}",
        f"//storage.googleapis.com/projects/_/buckets/{BUCKET}",
        f"//artifactregistry.googleapis.com/projects/{PROJECT}/locations/us-central1/repositories/beam-llm",
        f"//secretmanager.googleapis.com/{SECRET}",
    }


@pytest.mark.parametrize(
    ("cause", "changes", "cure"),
    [
        (lambda p: p.missing.add(BUCKET), {}, f"gcloud storage buckets create gs://{BUCKET}"),
        (lambda p: p.denied.add("storage.objects.delete"), {}, "--role=roles/storage.objectAdmin"),
        (lambda p: p.denied.add("bigquery.jobs.get"), {"output_table": "my-proj:a.b"}, "resourceViewer"),
        (lambda p: p.missing.add("token"), {"hf_token_secret": SECRET}, "gcloud secrets create token"),
        (
            lambda p: p.workers_access.update({"secretmanager.versions.access": "NOT_GRANTED"}),
            {"endpoint": "http://server/v1", "api_key_secret": SECRET},
            "gcloud secrets add-iam-policy-binding token",
        ),
        (lambda p: None, {"model_name": "acme/tiny", **PRIVATE}, "gcloud compute routers nats create"),
        (lambda p: None, {"input_source": "s3://lake/in.csv", **PRIVATE}, "a table is outside Google Cloud"),
        (lambda p: None, {"sdk_container_image": None}, "gcloud builds submit"),
    ],
)
def test_the_doctor_also_looks_at_data_and_secrets(cause, changes, cure, project, doctor):
    cause(project)
    status, printed = doctor(**changes)
    assert (status, printed.count("FAULT"), cure in printed) == (1, 1, True)


def test_credentials_that_have_expired_are_one_finding(doctor, monkeypatch):
    monkeypatch.setattr(
        AnonymousCredentials, "before_request", Mock(side_effect=RefreshError("invalid_grant"))
    )
    status, printed = doctor()
    assert (status, printed.count("\n"), "$ gcloud auth application-default login" in printed) == (1, 2, True)


def test_nat_and_preemptible_quota_count(project, doctor):
    project.routers = [{"network": f"{COMPUTE}/global/networks/default", "nats": [{"name": "out"}]}]
    project.quotas.update(NVIDIA_L4_GPUS=(0, 0), PREEMPTIBLE_NVIDIA_L4_GPUS=(8, 0))
    assert doctor(model_name="acme/tiny", flex_start=True, **PRIVATE)[0] == 0


def test_a_look_up_that_is_denied_only_warns(cloud, dataflow, project, doctor, caplog):
    doctor(service_account_email=WORKER)
    project.errors = dict.fromkeys(project.hosts, DENIED)
    about = {"consumer": "projects/1234", "service": "policytroubleshooter.googleapis.com"}
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "SERVICE_DISABLED",
        "metadata": about,
    }
    project.errors["policytroubleshooter"] = DENIED | {"details": [info]}

    assert cloud.launch({"service_account_email": WORKER}).job_id == JOB_ID
    assert "Could not check: your roles, APIs, worker roles, image, GPU, GPU quota, network." in caplog.text
    status, printed = doctor(service_account_email=WORKER)
    assert (status, printed.count("not checked: 403 The caller does not")) == (0, 8)
    assert "$ gcloud services enable policytroubleshooter.googleapis.com --project=1234" in printed


def test_a_reply_that_makes_no_sense_only_warns(cloud, project, doctor):
    project.image = []
    status, printed = doctor()
    assert (status, "note  image          not checked: AttributeError" in printed) == (0, True)


def test_what_may_be_no_fault_only_warns(cloud, dataflow, project, caplog, monkeypatch):
    project.quotas["NVIDIA_L4_GPUS"] = (1, 1)
    project.workers_access["storage.objects.delete"] = "NOT_GRANTED"
    project.workers_access["dataflow.workItems.lease"] = "UNKNOWN_INFO_DENIED"
    del project.image["config"]["Labels"]

    assert cloud.launch().job_id == JOB_ID
    for text in (
        "1 of 1 are in use",
        "lacks storage.objects.delete",
        "Could not check: worker roles, image.",
    ):
        assert text in caplog.text


def test_googles_token_is_sent_to_no_other_registry(project, doctor):
    for host in ("images.example", f"{REGISTRY}.example", "gcr.io.example:443"):
        assert "is not in Artifact Registry" in doctor(sdk_container_image=f"{host}/a/b/worker:1")[1]
    assert [host for host in project.hosts if "example" in host] == []


def test_a_cure_gives_the_users_text_to_gcloud_as_it_is(project, doctor, tmp_path):
    account = "a b'$(touch made);`touch made`@example.com"
    project.workers_access["dataflow.workItems.lease"] = "NOT_GRANTED"
    (cure,) = [line for line in doctor(service_account_email=account)[1].splitlines() if "$ gcloud" in line]

    script = 'gcloud() { printf "%s\\n" "$@"; }; ' + cure.strip().removeprefix("$ ")
    words = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines()
    assert (words[-1], (tmp_path / "made").exists()) == (f"--member=serviceAccount:{account}", False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--project=test-project"], "only with --runner DataflowRunner"),
        (["--runner=DataflowRunner", "--temp_location=gs://test-bucket/t"], "needs project and region"),
        (["--runner=DataflowRunner", "--regoin=us-east1"], 'Did you mean "region"'),
    ],
)
def test_the_doctor_refuses_flags_that_name_no_project(words, message, capsys):
    assert main(["doctor", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("secret", [None, SECRET])
def test_a_key_that_would_stay_on_this_machine_is_pointed_out(secret, doctor, monkeypatch, caplog):
    monkeypatch.setenv("BEAM_LLM_API_KEY", "sk-never-shown-0123456789")
    doctor(endpoint="http://server/v1", api_key_secret=secret)
    assert ("does not reach the workers" in caplog.text, "sk-never" in caplog.text) == (not secret, False)
