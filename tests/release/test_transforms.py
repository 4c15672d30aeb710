"""Small pipelines with `Generate`, formatters, `BatchByPrefix` and the Delta transforms."""

import itertools

import pyarrow as pa
import pytest
from deltalake import DeltaTable

import beam_llm
from tests.release import formatters
from tests.release.run_cases import PROMPTS, RUN_ID
from tests.release.server import MODEL
from tests.release.support import apply, column, error_code, generate, read_delta, restore, run_pipeline

SHUFFLED = [f"{topic * 100}\n\n{number}" for number in range(4) for topic in "abc"]


def test_generate_gives_a_dict_with_the_rows_columns_and_the_answers(server):
    assert generate(["Q: one"], MODEL, endpoint=server.url) == [
        {
            "prompt": "Q: one",
            "model_output": "live Q: one",
            "model_output_row_id": "76f721ccb2122664982896e24421c93b-0",
            "model_output_error": None,
            "model_output_finish_reason": "stop",
            "model_output_prompt_tokens": 10,
            "model_output_cached_tokens": 4,
            "model_output_completion_tokens": 2,
        }
    ]


def test_a_row_that_fails_has_its_released_error_code(server):
    def strict(row, response):
        return 1 / 0 if row["id"] == 5 else response.parsed

    prompts = ["Q: fine", None, "Q: refuse", "Q: " + "x" * 9000, "Q: long", "Q: raises", "Q: a", "Q: b"]
    rows = [{"id": min(number, 6), "prompt": prompt} for number, prompt in enumerate(prompts)]
    options = {"endpoint": server.url, "pk_column": "id"}

    answered = generate(
        rows, MODEL, output_schema="team string, minutes int", output_formatter=strict, **options
    )
    [ill_typed] = generate(rows[:1], MODEL, output_schema="team string, minutes boolean", **options)

    assert [error_code(row) for row in sorted(answered, key=lambda row: row["id"])] == [
        *(None, "invalid_input", "rejected", "prompt_too_long", "truncated", "formatter_failed"),
        *("duplicate_key", "duplicate_key"),
    ]
    assert error_code(ill_typed) == "invalid_output"


def test_a_formatter_gets_the_row_and_the_response_and_stays_callable(server):
    @beam_llm.output_formatter
    def tagged(row, response):
        return f"{row['tag']} {response.text}"

    [row] = generate([{"prompt": "Q: one", "tag": "a"}], MODEL, endpoint=server.url, output_formatter=tagged)

    assert (row["model_output"], row["model_output_raw"]) == ("a live Q: one", "live Q: one")
    assert tagged({"tag": "b"}, beam_llm.Response({"choices": [{"text": "c"}]})) == "b c"


def test_a_stream_formatter_gets_chunks_and_can_end_the_answer(server):
    reference = f"{formatters.__name__}:first_words"

    [row] = generate(["Q: one"], MODEL, endpoint=server.url, output_formatter=reference)

    assert (row["model_output"], row["model_output_finish_reason"]) == ("t1 t2", None)
    assert formatters.first_words({}, iter([beam_llm.Chunk("a "), beam_llm.Chunk("b ")])) == "a b"


@pytest.mark.parametrize("strategy", ["auto", "ordered", "keyed", "off"])
def test_batches_hold_every_element_once_and_keep_to_their_size(strategy):
    batches = apply(
        beam_llm.BatchByPrefix(beam_llm.PrefixBatchingConfig(strategy=strategy, batch_size=5)), SHUFFLED
    )

    assert sorted(itertools.chain(*batches)) == sorted(SHUFFLED)
    assert max(map(len, batches)) <= 5


@pytest.mark.parametrize("config", [None, {"strategy": "keyed", "key_fn": lambda text: text[0]}])
def test_elements_that_share_a_prefix_are_neighbours(config):
    batches = apply(beam_llm.BatchByPrefix(config and beam_llm.PrefixBatchingConfig(**config)), SHUFFLED)

    runs = [topic for batch in batches for topic, _ in itertools.groupby(text[0] for text in batch)]
    assert sorted(runs) == ["a", "b", "c"]


def test_delta_tables_are_written_and_read_by_version(tmp_path):
    schema = pa.schema({"id": pa.int64(), "team": pa.string()})
    first = [{"id": 1, "team": "a"}, {"id": 2, "team": None}]

    counts = apply(beam_llm.WriteToDelta(tmp_path, schema, partition_by=["team"]), first)
    version = DeltaTable(tmp_path).version()
    apply(beam_llm.WriteToDelta(str(tmp_path), mode="overwrite"), [{"id": 3}])
    earlier = beam_llm.ReadFromDelta(tmp_path, version=version, columns=["id"])

    assert counts == [2]
    assert DeltaTable(tmp_path).metadata().partition_columns == ["team"]
    assert earlier.schema == pa.schema({"id": pa.int64()})
    assert column(run_pipeline(lambda pipeline: pipeline | earlier)[0], "id") == [1, 2]
    latest, _ = run_pipeline(lambda pipeline: pipeline | beam_llm.ReadFromDelta(str(tmp_path)))
    assert latest == [{"id": 3, "team": None}]


def test_write_to_delta_knows_a_run_id_that_the_release_committed(tmp_path):
    table = restore("outputs/delta", tmp_path) / "out"

    apply(beam_llm.WriteToDelta(table, run_id=RUN_ID), [{"prompt": "Q: again"}])
    apply(beam_llm.WriteToDelta(table, run_id="night-2"), [{"prompt": "Q: new"}])

    assert column(read_delta(table), "prompt") == ["Q: new", *PROMPTS]
