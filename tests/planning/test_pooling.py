import beam_llm
from tests.job.test_pooling import EMBEDDER, classifier
from tests.planning.support import CONFIG, cache_of, questions, word_model, words


def test_an_encoder_caches_nothing_and_takes_texts_up_to_its_trained_length(tmp_path):
    model = word_model(tmp_path / "model", EMBEDDER | {"sentence_bert_config.json": {"max_seq_length": 41}})
    texts = [f"{words(36, 0)} {words(4, seed)}" for seed in range(5)]
    rows = [{"prompt": text} for text in [*texts, texts[0], words(41, 0), ""]]

    plan = beam_llm.plan(rows, str(model), task="embed", **cache_of(1000))

    assert (plan.requests, plan.duplicate_rows, plan.invalid_rows) == (6, 1, 1)
    assert (plan.max_model_len, plan.too_long_rows, plan.cramped_rows) == (41, 1, 0)
    assert plan.prompt_tokens == plan.planned_tokens == plan.floor_tokens == 5 * 41
    assert "caches no prefix" in str(plan)


def test_a_causal_reranker_computes_each_query_once(tmp_path):
    model = word_model(tmp_path / "model", classifier("relevant", **CONFIG))
    columns = {"query_column": "context", "document_column": "question"}

    plan = beam_llm.plan(questions(), str(model), task="score", **columns, **cache_of(24))

    assert plan.prompt_tokens == 50 * 43
    assert plan.planned_tokens == 10 * 36 + 50 * 7 < plan.input_order_tokens
