"""Dataflow updates a running stream only if its stateful steps keep their labels, and their state loads.

The pickle holds a request that waited for its batch, and a row that waited for a commit, from release 0.1.
"""

import pickle
from pathlib import Path

from beam_llm.inference import stream
from beam_llm.job.spec import JobSpec
from beam_llm.job.submit import Submission
from tests.support.jobs import read_delta
from tests.support.pipelines import local_pipeline
from tests.support.stand_in import MODEL, answer_to
from tests.support.streams import SUBSCRIPTION, FakePubSub, run_stream

STATE = Path(__file__).with_name("stream_state_0_1.pickle")


def test_a_request_of_the_release_is_answered(server, tmp_path, monkeypatch):
    request, row = pickle.loads(STATE.read_bytes())
    monkeypatch.setattr(stream, "_encode", lambda *_: request)
    run_stream([{}], model_name=MODEL, endpoint=server.url, output_table=f"delta:{tmp_path}")

    (answered,) = read_delta(tmp_path)
    assert (answered["model_output"], answered["model_output_row_id"]) == (answer_to("waiting"), "message-7")
    assert (row.values, row.error.code) == ({"prompt": "done"}, "rejected")


def test_stateful_steps_keep_their_labels(server, tmp_path):
    spec = JobSpec.parse(
        input_source=SUBSCRIPTION, model_name=MODEL, endpoint=server.url, output_table=f"delta:{tmp_path}"
    )
    with FakePubSub():
        job = Submission.prepare(spec, {}, "").job
    job.build(pipeline := local_pipeline(runner="BundleBasedDirectRunner", streaming=True))

    batching = "Answer/PrefixAwareRunInference/BatchByPrefix/GroupByPrefixKey"
    expected = {f"{batching}/GroupKeys", f"{batching}/PackLanes", "Append/GatherRows", "Append/GatherFiles"}
    assert expected <= pipeline.applied_labels
