"""Tables of many ranges and chunks. Limits are lowered, so that a few hundred rows make one."""

import itertools
import random
from collections import Counter

import pytest

from beam_llm.batching import ranges
from beam_llm.core import block
from beam_llm.inference import send, shuffle
from tests.support.jobs import codes, read_jsonl, run_job, write_jsonl
from tests.support.stand_in import answer_to


@pytest.fixture
def answer(server, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_ROWS", 16)
    monkeypatch.setattr(block, "BLOCK_ROWS", 25)
    monkeypatch.setattr(shuffle, "_BUFFER_BYTES", 100_000)
    monkeypatch.setattr(send, "_CHUNK_BYTES", 60_000)

    def run(rows, **options):
        server.requests.clear()
        source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
        options = {
            "endpoint": server.url,
            "checkpoint_path": tmp_path / "kept",
            "max_error_rate": 1,
            **options,
        }
        run.report = run_job(source, output, **options)
        return read_jsonl(output)

    return run


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefix_batching": "off"},
        {"prefix_batching": "keyed"},
        {"prefix_column": "n"},
        {"key_fn": lambda row: random.random()},
        {"pipeline_options": {"direct_num_workers": 3}},
    ],
)
def test_each_request_is_sent_once_and_each_row_has_its_own_id(answer, server, options):
    prompts = shuffled(["hot"] * 300 + [f"p{index}" for index in range(150)] * 2)
    table = [{"prompt": prompt, "n": index % 7} for index, prompt in enumerate(prompts)]
    first = answer(table, **options)

    assert sorted(server.prompts) == sorted(set(prompts))
    assert sorted((row["prompt"], row["model_output"]) for row in first) == [
        (p, answer_to(p)) for p in sorted(prompts)
    ]
    assert len({row["model_output_row_id"] for row in first}) == 600

    again = answer([*table, {"prompt": "new", "n": 0}], **options)
    assert (server.prompts, answer.report["reused_rows"]) == (["new"], 600)
    assert {row["model_output_row_id"] for row in first} < {row["model_output_row_id"] for row in again}


def test_identical_sampled_rows_keep_their_answers_across_chunks(answer, server):
    server.intercept = lambda body, request: {"content": str(len(server.requests))}
    first, again = (
        {row["model_output_row_id"]: row["model_output"] for row in answer(["same"] * 300, temperature=1)}
        for _ in range(2)
    )

    assert (first, server.requests) == (again, [])
    assert len(set(first.values())) == 300


def test_keys_that_repeat_in_different_ranges_fail_and_are_not_sent(answer, server):
    table = [{"id": index % 290, "prompt": f"p{index}"} for index in range(300)]
    rows = answer(table, pk_column="id")

    assert Counter(codes(rows).values()) == {None: 280, "duplicate_key": 20}
    assert sorted(server.prompts) == sorted(f"p{index}" for index in range(10, 290))
    assert "duplicate_key: 2 rows have id=3." in {row["model_output_error"] for row in rows}


def test_a_prompt_that_fills_many_chunks_does_not_scatter_its_neighbours(answer, server):
    prompts = [f"{tenant:02} " * 50 + str(index) for tenant in range(20) for index in range(4)]
    answer(shuffled(prompts + prompts[:1] * 500), max_in_flight=1)

    assert sum(one[:2] != other[:2] for one, other in itertools.pairwise(server.prompts)) <= 21


def test_off_keeps_the_order_within_a_range(server, tmp_path):
    prompts = shuffled([f"p{index}" for index in range(50)])
    source = write_jsonl(tmp_path / "in.jsonl", prompts * 2)
    run_job(source, tmp_path / "out.jsonl", endpoint=server.url, max_in_flight=1, prefix_batching="off")

    assert server.prompts == prompts
