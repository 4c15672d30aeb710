"""Launches that need no fleet, or whose job could only fail."""

import pytest
from apache_beam.runners.portability.portable_runner import PortableRunner

import beam_llm
from beam_llm import ConfigurationError, run_inference
from beam_llm.cli.main import main
from beam_llm.job.commit import finish
from beam_llm.job.submit import Submission
from beam_llm.job.tally import Tally
from tests.dataflow.server import JOB_ID
from tests.job.test_remote import PORTABLE
from tests.support.stand_in import MODEL, StandIn

ONCE = {"table_operation": "append", "run_id": "monday"}


@pytest.fixture
def committed(cloud, dataflow, monkeypatch):
    """A job named by `ONCE` has run as far as its commit."""
    jobs = []
    with monkeypatch.context() as patch:
        patch.setattr(Submission, "submit", lambda self: jobs.append(self.job))
        cloud.launch({"template_location": f"{cloud.root}/job.json"}, **ONCE)
    finish(jobs[0].commit, Tally(), [])


def test_a_run_that_has_committed_ends_at_launch(committed, cloud, dataflow, capsys):
    run = cloud.launch(num_gpus=8, **ONCE)
    assert (run.status, run.url, run.get_result()["rows"]) == ("DONE", None, 0)
    assert main(["run", *cloud.flags(**ONCE)]) == 0
    assert 'run "monday" had already committed' in capsys.readouterr().out
    assert dataflow.calls == []


def test_its_template_leaves_a_job_with_no_gpu(committed, cloud):
    own = {"experiments": ["worker_accelerator=type:nvidia-l4;count:1"], "num_workers": 8}
    for job in (cloud.describe(num_gpus=8, **ONCE), cloud.describe(own, **ONCE)):
        (pool,) = job.environment.worker_pools
        assert (pool.machine_type, pool.num_workers) == ("e2-standard-2", 1)
        assert "worker_accelerator" not in str(job)


def test_a_trial_gets_one_machine_and_needs_quota_for_no_more(cloud, project, caplog):
    project.quotas["NVIDIA_L4_GPUS"] = (1, 0)
    assert cloud.describe(num_gpus=64, limit=10).environment.worker_pools[0].num_workers == 1
    assert "takes 1 of its 64 machines" in caplog.text


def test_an_update_needs_a_job_that_is_running(cloud, dataflow):
    update = {"job_name": "triage", "update": True}
    with pytest.raises(ConfigurationError, match='no job named "triage" is running'):
        cloud.launch(update)
    dataflow.faults["list"] = [403]
    with pytest.raises(ConfigurationError, match=r"roles/dataflow\.viewer"):
        cloud.launch(update)
    cloud.launch({"job_name": "triage"})
    dataflow.states = ["PENDING"]
    with pytest.raises(ConfigurationError, match='no job named "triage" is running'):
        cloud.launch(update)
    dataflow.states = ["RUNNING"]
    cloud.launch(update)
    assert dataflow.job.replace_job_id == JOB_ID


def test_a_worker_of_another_version_says_so_before_any_request(tmp_path, monkeypatch):
    run_pipeline = PortableRunner.run_pipeline

    def on_other_workers(*arguments):
        monkeypatch.setattr(beam_llm, "__version__", "9.9")
        return run_pipeline(*arguments)

    monkeypatch.setenv("BEAM_LLM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(PortableRunner, "run_pipeline", on_other_workers)
    (tmp_path / "in.txt").write_text("a\n")
    with StandIn() as server, pytest.raises(beam_llm.BeamLLMError, match=r"the workers have beam-llm 9\.9"):
        options = {"endpoint": server.url, "runner": "PortableRunner", "pipeline_options": PORTABLE}
        run_inference(tmp_path / "in.txt", MODEL, tmp_path / "out.jsonl", **options).get_result(0.01)
    assert server.requests == []
