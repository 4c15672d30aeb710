"""A task of one's own gets order, deduplication, resume and the commit from the job."""

import itertools

import pyarrow as pa

from beam_llm.batching.prompts import sort_key
from beam_llm.core.errors import RowError
from beam_llm.core.hashing import digest
from beam_llm.core.options import EngineOptions
from beam_llm.core.request import encode
from beam_llm.engine.spec import EngineSpec
from beam_llm.engine.wire import Route
from beam_llm.job.run import launch
from beam_llm.job.spec import JobSpec
from beam_llm.tasks.base import EncodedRequest, Task
from tests.support.jobs import read_delta
from tests.support.stand_in import MODEL, answer_to


class CountTokens(Task):
    route = Route("/completions", probe={"prompt": "Hi", "max_tokens": 1})

    def __init__(self, spec):
        self.engine = EngineSpec.resolve(spec.group(EngineOptions), "completions")

    def input_columns(self):
        return {"text": "the task"}

    def fields(self):
        return [pa.field("tokens", pa.int32())]

    def requests(self, rows):
        return [self._request(text) for text in rows.column("text")]

    def _request(self, text):
        if not text:
            return RowError("invalid_input", "there is nothing to count.")
        body = encode({"prompt": text, "max_tokens": 1, "model": MODEL})
        return EncodedRequest(digest(body), body, sort_key(body))

    def columns(self, rows, replies):
        return [
            pa.array([reply.body and reply.body["usage"]["prompt_tokens"] for reply in replies], pa.int32())
        ]


class Counting(JobSpec):
    def tasks(self, *, typed):
        return [CountTokens(self)]


class AnsweringAndCounting(JobSpec):
    def tasks(self, *, typed):
        return [*super().tasks(typed=typed), CountTokens(self)]


def run(kind, rows, server, folder):
    server.requests.clear()
    places = {"input_source": rows, "output_table": f"delta:{folder}/out", "checkpoint_path": folder / "kept"}
    spec = kind.parse(model_name=MODEL, endpoint=server.url, max_in_flight=1, **places)
    return launch(spec, {}, detach=False).get_result(), read_delta(folder / "out")


def test_a_new_task_is_ordered_deduplicated_resumed_and_committed(server, tmp_path):
    texts = [f"{tenant} " * 100 + str(index) for index in range(5) for tenant in "abc"]
    report, rows = run(Counting, [{"text": text} for text in [*texts, *texts, ""]], server, tmp_path)

    assert sorted(server.prompts) == sorted(texts)
    assert sum(one[0] != other[0] for one, other in itertools.pairwise(server.prompts)) == 2
    assert (report["duplicate_rows"], report["error_rows"]) == (15, 1)
    assert {(row["tokens"], row["tokens_error"]) for row in rows} == {
        (51, None),
        (None, "invalid_input: there is nothing to count."),
    }
    assert len({row["tokens_row_id"] for row in rows}) == 31

    report, rows = run(Counting, [{"text": text} for text in [*texts, "new"]], server, tmp_path)
    assert (server.prompts, report["reused_rows"], len(rows)) == (["new"], 15, 16)


def test_a_rows_requests_travel_together_and_fail_apart(server, tmp_path):
    table = [{"prompt": f"ask {index}", "text": f"count {index}"} for index in range(6)]
    run(AnsweringAndCounting, table, server, tmp_path)
    pairs = list(zip(server.prompts[::2], server.prompts[1::2], strict=True))
    assert sorted(pairs) == [(row["prompt"], row["text"]) for row in table]

    _, rows = run(AnsweringAndCounting, [*table, {"prompt": "alone", "text": ""}], server, tmp_path)
    (row,) = [row for row in rows if row["tokens_error"]]
    assert (server.prompts, row["model_output"], row["tokens"]) == (["alone"], answer_to("alone"), None)
