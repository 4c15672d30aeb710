"""Search in two steps: embeddings find a few passages for each question, and a reranker picks the best."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import beam_llm

CANDIDATES = 5


def retrieve(folder, **options):
    """Each question with each of its nearest passages. A passage is one sentence of a manual."""
    rows = [
        json.loads(line) for line in (Path(__file__).parent / "data/questions.jsonl").read_text().splitlines()
    ]
    questions = [row["question"] for row in rows]
    passages = sorted({sentence for row in rows for sentence in row["manual"].split(". ")})
    beam_llm.run_inference(
        [{"text": text} for text in questions + passages],
        "sentence-transformers/all-MiniLM-L6-v2",
        f"{folder}/vectors.parquet",
        task="embed",
        prompt_column="text",
        output_column="vector",
        **options,
    )
    table = pq.read_table(f"{folder}/vectors.parquet")
    vectors = dict(zip(table["text"].to_pylist(), table["vector"].to_numpy(), strict=True))
    index = np.stack([vectors[passage] for passage in passages])
    # This model's vectors have length 1, so their product is their cosine.
    return [
        {"query": question, "document": passages[nearest]}
        for question in questions
        for nearest in np.argsort(index @ vectors[question])[-CANDIDATES:]
    ]


def rerank(candidates, folder, **options):
    """The best passage for each question."""
    beam_llm.run_inference(
        candidates,
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        f"{folder}/scores.parquet",
        task="score",
        output_column="score",
        **options,
    )
    rising = pq.read_table(f"{folder}/scores.parquet").sort_by("score").to_pylist()
    return {row["query"]: row["document"] for row in rising}


if __name__ == "__main__":
    for question, passage in rerank(retrieve("out"), "out").items():
        print(f"{question}\n    {passage}")
