"""What a stream refuses, or settles, before it starts."""

import subprocess
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from beam_llm.connectors.locations import Cloud, open_sink
from beam_llm.core.errors import ConfigurationError
from beam_llm.job.spec import JobSpec
from beam_llm.job.stream import prepare_stream, stream_options
from tests.support.stand_in import MODEL, StandIn
from tests.support.streams import ANSWERS, SUBSCRIPTION, TOPIC, FakePubSub


@pytest.fixture(scope="module")
def prepare():
    with StandIn() as server, FakePubSub():

        def prepare(**options):
            usual = {"input_source": SUBSCRIPTION, "output_table": ANSWERS, "endpoint": server.url}
            spec = JobSpec.parse(model_name=MODEL, **{**usual, **options})
            return prepare_stream(spec, stream_options(spec, {}))

        yield prepare


def spec_of(source):
    return JobSpec.parse(input_source=source, model_name=MODEL, output_table=ANSWERS)


def test_only_a_pubsub_input_is_a_stream():
    sources = [SUBSCRIPTION, TOPIC, "projects/test-project/topics/a/b.jsonl", "in.csv", [{"prompt": "a"}]]

    assert [spec_of(source).is_stream for source in sources] == [True, True, False, False, False]


def test_telling_a_stream_does_not_import_beam():
    script = "import sys, beam_llm.job.spec; print('apache_beam' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ("DirectRunner", "BundleBasedDirectRunner"),
        ("FnApiRunner", "BundleBasedDirectRunner"),
        ("DataflowRunner", "DataflowRunner"),
    ],
)
def test_a_local_runner_is_replaced_by_one_that_can_stream(given, chosen):
    options = stream_options(spec_of(TOPIC), {"runner": given, "region": "us-east1"})

    assert options == {"runner": chosen, "region": "us-east1", "streaming": True}


@pytest.mark.parametrize(
    "options",
    [
        {"limit": 5},
        {"max_error_rate": 0.1},
        {"report": "report.json"},
        {"run_id": "monday"},
        {"checkpoint_path": "kept"},
        {"input_format": "csv"},
        {"csv_delimiter": ";"},
        {"encoding": "cp1252"},
        {"window_secs": 5},
        {"partition_by": "prompt"},
        {"table_operation": "overwrite"},
        {"prefix_batching": "ordered"},
        {"max_batch_duration_secs": 2, "prefix_batching": "off"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_a_stream_cannot_honour_is_refused_by_name(prepare, options):
    with pytest.raises(ConfigurationError, match=f"^{next(iter(options))}"):
        prepare(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_table": "out-*.jsonl"}, "cannot finish the files out-.*Write to delta:PATH"),
        ({"output_table": TOPIC}, "would answer itself forever"),
        ({"input_schema": "promt string"}, 'column "prompt" is not in input_schema. Did you mean "promt"'),
        ({"input_schema": "prompt string, model_output string"}, 'already has a column "model_output"'),
        ({"endpoint": None, "vllm_executable": "/no/such/vllm"}, "/no/such/vllm"),
    ],
)
def test_a_job_that_cannot_work_is_refused(prepare, options, message):
    with pytest.raises(ConfigurationError, match=message):
        prepare(**options)


def test_a_table_with_other_columns_is_refused_until_keep_columns_fits_it(prepare, tmp_path):
    columns = prepare(keep_columns="prompt").write.schema
    DeltaTable.create(tmp_path, columns.append(pa.field("note", pa.string())))

    with pytest.raises(ConfigurationError, match=r'no column "_overflow".*keep_columns'):
        prepare(output_table=f"delta:{tmp_path}")
    assert prepare(output_table=f"delta:{tmp_path}", keep_columns="prompt").write.schema == columns


def test_a_batch_job_cannot_write_to_pubsub():
    with pytest.raises(ConfigurationError, match="a batch job commits all its rows at once"):
        open_sink(ANSWERS, Cloud())
