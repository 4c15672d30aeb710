"""Building a template, launching it, and what its caller may set."""

import json

import pytest
from google.cloud import dataflow_v1beta3 as api

from beam_llm import ConfigurationError
from beam_llm.cli.flex import template_main
from beam_llm.cli.main import main
from beam_llm.core import storage
from beam_llm.dataflow.guard import ALLOW_VARIABLE, IMAGE_VARIABLE
from beam_llm.dataflow.templates import read_template
from tests.dataflow.server import JOB_ID
from tests.dataflow.support import IMAGE
from tests.support import discovery

LAUNCHER = IMAGE.replace("worker:1", "launcher-batch:launcher-1")
FORMATTER = b"def shout(row, response):\n    return response.text.upper()\n"


@pytest.fixture
def template(cloud):
    path, default = f"{cloud.root}/batch.json", f"--temp_location={cloud.beam.pop('temp_location')}"
    assert main(["template", "build", "batch", path, "--image", LAUNCHER, default]) == 0
    del cloud.beam["sdk_container_image"]
    return path


@pytest.fixture
def launcher(cloud, monkeypatch):
    """Runs the batch main in the launcher image's environment."""
    monkeypatch.setenv("FLEX_TEMPLATE_PYTHON_PY_FILE", "batch_inference.py")
    monkeypatch.setenv(IMAGE_VARIABLE, IMAGE)

    def run(**parameters):
        own = {"template_location": f"{cloud.root}/job.json", "temp_location": f"{cloud.root}/temp"}
        return template_main(streaming=False, arguments=cloud.flags(**own | parameters))

    return run


def test_the_template_is_what_the_service_reads(template, cloud):
    stored = json.loads(storage.read(template))
    assert (stored["image"], stored["sdkInfo"]) == (LAUNCHER, {"language": "PYTHON"})
    assert stored["defaultEnvironment"] == {
        "tempLocation": f"{cloud.root}/temp",
        "stagingLocation": f"{cloud.root}/temp/staging",
    }
    discovery.check_value("dataflow", {"$ref": "ContainerSpec"}, stored, "the template")
    assert api.ContainerSpec.from_json(json.dumps(stored)).metadata.name == "beam-llm batch inference"


@pytest.mark.parametrize(
    ("words", "message"),
    [(["batch.json"], "Give a gs:// path"), (["gs://b/t.json", "--project=mine"], "cannot hold project")],
)
def test_a_wrong_build_is_refused(words, message, capsys):
    assert main(["template", "build", "batch", *words, "--image", LAUNCHER]) == 2
    assert message in capsys.readouterr().err


def test_options_reach_the_launchers_job_unchanged(template, cloud, dataflow, launcher, tmp_path):
    (tmp_path / "prompt.jinja").write_text("Say, «politely»:\n{{ prompt }}\n\n")
    options = {
        "output_schema": {"type": "object", "properties": {"team": {"type": "string"}}},
        "system_prompt": "--a=b, c\nd",
        "stop": ["a,b", "[1]"],
        "keep_columns": ["prompt"],
        "temperature": 0.5,
        "auto_build_prompt": False,
        "flex_start": True,
        "num_gpus": 2,
    }
    beam = {
        "labels": ["team=a", '{"cost": "b"}'],
        "use_public_ips": False,
        "experiments": ["mine"],
        "disk_type": "ssd",
    }
    run = cloud.launch(
        beam, runner=None, template=template, prompt_template_file=tmp_path / "prompt.jinja", **options
    )

    launch, environment = dataflow.launch, dataflow.launch.environment
    assert (run.job_id, launch.container_spec_gcs_path) == (JOB_ID, template)
    assert dict(environment.additional_user_labels) == {"team": "a", "cost": "b"}
    assert (environment.ip_configuration.name, environment.additional_experiments) == (
        "WORKER_IP_PRIVATE",
        ["mine"],
    )
    assert set(launch.parameters) <= {each.name for each in read_template(template).metadata.parameters}
    assert environment.additional_pipeline_options == ["disk_type=ssd"]
    assert environment.staging_location == f"{cloud.root}/temp/staging"

    assert launcher(**launch.parameters, disk_type="ssd", dataflow_endpoint=None) == 0
    (pool,) = cloud.described().environment.worker_pools
    assert (pool.num_workers, pool.disk_type, pool.worker_harness_container_image) == (2, "ssd", IMAGE)
    dataflow.states = ["QUEUED", "DONE"]
    assert run.get_result(0.001)["output_table"] == cloud.job["output_table"]
    assert {name: run.config[name] for name in options} == options | {
        "output_schema": json.dumps(options["output_schema"])
    }
    assert storage.read(run.config["prompt_template_file"]) == (tmp_path / "prompt.jinja").read_bytes()


def test_each_prompts_local_files_reach_the_launcher(template, cloud, dataflow, launcher, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("{{ prompt }} " + name)
    prompts = {name: {"prompt_template_file": tmp_path / name, "seed": None} for name in "ab"}
    cloud.launch(runner=None, template=template, prompts=prompts)

    sent = json.loads(dataflow.launch.parameters["prompts"])
    assert [storage.read(own["prompt_template_file"])[-2:] for own in sent.values()] == [b"a\n", b"b\n"]
    assert launcher(**dataflow.launch.parameters, dataflow_endpoint=None) == 0


def test_the_launchers_refusal_reaches_the_caller(template, cloud, dataflow, launcher):
    run = cloud.launch(template=template, prompt_column="promt")
    assert launcher(**dataflow.launch.parameters, dataflow_endpoint=None) == 2
    dataflow.states, dataflow.messages = ["FAILED"], [("ERROR", "Template launch failed. See console logs.")]
    with pytest.raises(ConfigurationError, match='Did you mean "prompt"'):
        run.get_result(0.001)


@pytest.mark.parametrize("faults", [[503, 500], ["lose the reply"]])
def test_a_launch_that_is_retried_starts_one_job(faults, template, cloud, dataflow):
    dataflow.faults["launch"] = list(faults)
    assert cloud.launch(template=template).job_id == JOB_ID
    assert dataflow.calls.count("launch") == len(faults) + 1


def test_an_update_needs_a_running_job_and_carries_its_renamed_steps(cloud, dataflow, project):
    path = f"{cloud.root}/streaming.json"
    assert main(["template", "build", "streaming", path, "--image", LAUNCHER]) == 0
    stream = {"template": path, "input_source": "projects/test-project/topics/in"}
    update = {"job_name": "triage", "update": True, "transform_name_mapping": {"Old": "New"}}
    with pytest.raises(ConfigurationError, match='no job named "triage" is running'):
        cloud.launch(update, **stream)
    cloud.launch({"job_name": "triage"}, **stream)

    project.workers_access["dataflow.jobs.list"] = "NOT_GRANTED"
    with pytest.raises(ConfigurationError, match=r"--role=roles/dataflow\.viewer"):
        cloud.launch(update, **stream)
    project.workers_access.clear()
    cloud.launch(update, **stream)
    assert (dataflow.launch.update, dict(dataflow.launch.transform_name_mappings)) == (True, {"Old": "New"})
    assert dataflow.launch.environment.additional_pipeline_options == []


def test_the_project_is_checked_before_a_launcher_is_started(template, cloud, dataflow, project):
    project.missing.add("launcher-1")
    project.quotas["NVIDIA_L4_GPUS"] = (0, 0)
    with pytest.raises(ConfigurationError, match=r"(?s)launcher-1 does not exist.*NVIDIA_L4_GPUS"):
        cloud.launch(template=template)
    assert dataflow.calls == []


def test_a_caller_who_may_name_an_endpoint_may_not_name_its_secret(launcher, monkeypatch, capsys):
    monkeypatch.setenv(ALLOW_VARIABLE, "endpoint")
    assert launcher(endpoint="http://server/v1", api_key_secret="projects/test-project/secrets/key") == 2
    assert "does not allow api_key_secret" in capsys.readouterr().err


def test_a_running_jobs_name_is_refused(template, cloud, dataflow):
    cloud.launch({"job_name": "nightly"}, template=template)
    with pytest.raises(ConfigurationError, match="Choose another job_name"):
        cloud.launch({"job_name": "nightly"}, template=template)


def test_what_a_template_cannot_take_is_refused_before_launch(template, cloud, dataflow):
    storage.write(
        f"{cloud.root}/old.json", b'{"image": "old", "metadata": {"parameters": [{"name": "model_name"}]}}'
    )
    for options, message in [
        ({"output_formatter": len}, "output_formatter: a template takes only text and JSON"),
        ({"input_source": "projects/test-project/topics/in"}, "needs a streaming template"),
        ({"output_table": "out.csv"}, "on this machine"),
        ({"tensor_parallel_size": 3}, "nearest tensor_parallel_size"),
        ({"template": "batch.json"}, "expected the gs:// file"),
        ({"template": f"{cloud.root}/missing.json"}, "template: cannot read"),
        ({"template": cloud.job["input_source"]}, "is not a Flex template"),
        ({"template": f"{cloud.root}/old.json"}, "does not take input_source or output_table"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            cloud.launch(**{"template": template} | options)
    assert dataflow.calls == []


@pytest.mark.parametrize(
    "parameter",
    [
        "output_formatter={root}/elsewhere/f.py:shout",
        "output_formatter={root}/trusted-not/f.py",
        "output_formatter={root}/trusted/../elsewhere/f.py:shout",
        "output_formatter={root}/trusted/f.py:json.dumps",
        "output_formatter=json:dumps",
        'prompts={"a": {"output_formatter": "json:dumps"}}',
        "key_fn={root}/elsewhere/f.py:shout",
        "trust_remote_code=true",
        "vllm_executable=/opt/other/vllm",
        'env_vars={"PYTHONPATH": "/opt/other"}',
        'vllm_server_kwargs={"trust-remote-code": true}',
        "model_cache_dir=/opt/venv",
        "sdk_container_image=images.example/other:1",
        "worker_harness_container_image=images.example/other:1",
        "setup_file=./setup.py",
        "extra_package={root}/other.whl",
        "requirements_file={root}/requirements.txt",
        "sdk_location={root}/beam.tar.gz",
        "beam_plugin=other.Plugin",
        "experiments=runner_harness_container_image=images.example/other:1",
    ],
)
def test_a_caller_cannot_bring_code_of_their_own(parameter, cloud, launcher, monkeypatch, capsys):
    monkeypatch.setenv(ALLOW_VARIABLE, f"{cloud.root}/trusted")
    name, _, value = parameter.replace("{root}", cloud.root).partition("=")
    assert launcher(**{name: value}) == 2
    assert "this template does not allow" in capsys.readouterr().err
    assert cloud.written() == {}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"runner": "FnApiRunner"}, "Dataflow sets a template's runner"),
        ({"template_location": ""}, "Dataflow sets a template's runner"),
        ({"template": "gs://b/other.json"}, "would do nothing inside a template"),
        ({"system_prompt_file": "pyproject.toml"}, "Give a gs:// file"),
        ({"prompts": '{"a": {"system_prompt_file": "pyproject.toml"}}'}, '"a": system_prompt_file: a templ'),
        ({"input_source": "projects/test-project/topics/in"}, "needs the streaming template"),
        ({"max_new_token": "5"}, 'Did you mean "max_new_tokens"'),
    ],
)
def test_the_launcher_only_ever_describes_its_own_kind_of_job(parameters, message, launcher, capsys):
    assert launcher(**parameters) == 2
    assert message in capsys.readouterr().err


def test_the_builder_can_allow_folders_and_options(cloud, launcher, monkeypatch):
    storage.write(f"{cloud.root}/trusted/f.py", FORMATTER)
    monkeypatch.setenv(ALLOW_VARIABLE, f"{cloud.root}/trusted/, env_vars")
    allowed = {"output_formatter": f"{cloud.root}/trusted/f.py:shout", "env_vars": '{"A": "b"}'}
    assert launcher(**allowed, trust_remote_code="false") == 0
    assert cloud.described().environment.worker_pools[0].machine_type == "g2-standard-4"
