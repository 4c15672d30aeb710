from beam_llm import run_inference
from tests.support.stand_in import MODEL, answer_to


def test_a_bigquery_output_comes_back_in_the_inputs_order(server, bigquery, gcs):
    rows = [{"prompt": prompt} for prompt in "cabc"]
    options = {"endpoint": server.url, "pipeline_options": {"temp_location": gcs}}
    run = run_inference(rows, MODEL, bigquery.location("out"), **options)

    assert run.to_arrow()["model_output"].to_pylist() == list(map(answer_to, "cabc"))
