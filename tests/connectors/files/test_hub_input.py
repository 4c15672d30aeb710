"""Data sets on a loopback Hub as input."""

import logging
import pickle
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_llm import ConfigurationError
from beam_llm.connectors.files import FileSource
from beam_llm.connectors.locations import Cloud, open_sink
from beam_llm.core.stores import hub as hub_store
from beam_llm.job.dataflow import check_job
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission
from tests.connectors.files.helpers import rows_of, values
from tests.support.hub import Hub
from tests.support.jobs import read_jsonl, run_job

TOKEN = "hf_secret"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub_store._sizes.cache_clear()
    with Hub() as running:
        running.use(monkeypatch, tmp_path)
        yield running


@pytest.fixture
def push(hub, tmp_path):
    def push(*prompts, **more):
        (data := tmp_path / uuid.uuid4().hex / "data").mkdir(parents=True)
        (data.parent / "README.md").write_text("# Tickets")
        (data.parent / ".gitattributes").write_text("*.parquet filter=lfs")
        pq.write_table(pa.table({"prompt": prompts}), data / "train-0.parquet", row_group_size=1)
        pq.write_table(pa.table({"prompt": ["held out"]}), data / "test-0.parquet")
        return hub.add("datasets/acme/tickets", data.parent, **more)

    return push


def prompts(url):
    return [row["prompt"] for row in values(rows_of(FileSource(url)))]


def test_a_job_reads_the_commit_of_its_launch(hub, push, server, tmp_path, monkeypatch, caplog):
    commit, submit, graphs = push("a", "b", token=TOKEN), Submission.submit, []

    def after_a_new_commit(submission):
        push("newer", token=TOKEN)
        hub_store._sizes.cache_clear()  # As on a worker.
        graphs.append(pickle.dumps(submission.job.source))
        return submit(submission)

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(Submission, "submit", after_a_new_commit)
    caplog.set_level(logging.INFO)
    url = "hf://datasets/acme/tickets/data/train-*.parquet"
    report = run_job(url, tmp_path / "out.jsonl", endpoint=server.url)

    assert sorted(row["prompt"] for row in read_jsonl(tmp_path / "out.jsonl")) == ["a", "b"]
    assert report["input_source"] == url.replace("tickets", f"tickets@{commit}")
    assert any(path.startswith("/cdn/") for path in hub.requests)
    assert not [secret for secret in (TOKEN, "Signature") if secret in f"{caplog.text}{graphs}{report}"]
    # A run that is resumed now has the same checkpoint, and sees that its input is another.
    earlier, now = pickle.loads(graphs[0]), FileSource(url)
    assert earlier.identity() == now.identity() and earlier.version() != now.version()


def test_a_url_names_a_revision_and_a_file_a_folder_or_a_glob(hub, push, tmp_path):
    first = push("first")
    push("converted", revision="refs/convert/parquet")
    push("latest")
    (texts := tmp_path / "texts").mkdir()
    (texts / "a b#1.csv").write_text("prompt\none\ntwo\n")
    hub.add("datasets/acme/texts", texts)

    assert prompts("hf://datasets/acme/tickets") == ["held out", "latest"]
    assert prompts(f"hf://datasets/acme/tickets@{first}/data/") == ["held out", "first"]
    assert prompts("hf://datasets/acme/tickets@refs/convert/parquet/**/train-*") == ["converted"]
    assert prompts("hf://datasets/acme/texts/a b#1.csv") == ["one", "two"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/acme/tikets", 'no data set "acme/tikets"'),
        ("hf://datasets/acme/tickets@v9", 'no branch, tag or commit "v9"'),
        ("hf://datasets/acme/tickets/other/a.csv", "no file matches"),
        ("hf://datasets/acme/tickets/data", "is gated"),
        ("hf://datasets/tickets", "is not hf://datasets/ORG/NAME"),
    ],
)
def test_a_wrong_url_is_refused_at_launch(push, url, message):
    push("a", token=TOKEN)
    with pytest.raises(ConfigurationError, match=message):
        FileSource(url)


def test_the_hub_is_no_output_and_a_token_does_not_reach_dataflow(hub, push):
    push("a", token=TOKEN)
    with pytest.raises(ConfigurationError, match="Input files may also be"):
        open_sink("hf://datasets/acme/tickets/out.csv", Cloud())
    spec = JobSpec.parse(
        input_source="hf://datasets/acme/tickets", model_name="m", output_table="gs://b/o.csv"
    )
    with pytest.raises(ConfigurationError, match="token, which workers do not get"):
        check_job(spec, {})
    hub.close()
    with pytest.raises(ConfigurationError, match="Hub cannot be reached"):
        FileSource(spec.input_source)
