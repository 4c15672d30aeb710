"""The prompt loop on real vLLM."""

import psutil

from beam_llm.engine.warm import running_engines
from tests.real.conftest import vllm as vllm
from tests.real.support import EMBEDDER, SMOL, on_loopback_hub
from tests.support.jobs import command, read_jsonl, write_jsonl


def servers():
    return [engine.read("state.json")["replicas"][0]["token"] for engine in running_engines()]


def test_tries_and_a_job_share_one_engine_until_another_model_replaces_it(vllm, own_engines, tmp_path):
    rows = [{"country": country} for country in ("France", "Italy", "Japan")]
    job = {"input": write_jsonl(tmp_path / "in.jsonl", rows), "vllm_executable": vllm}
    asking = {**job, "model": SMOL, "prompt_template": "What is the capital of {{ country }}?"}
    asking["max_new_tokens"] = 12
    with on_loopback_hub(tmp_path, SMOL, EMBEDDER):
        status, shown, said = command("try", **asking)
        assert status == 0 and "Paris" in shown and "stays warm" in said
        first = servers()

        status, shown, _ = command("try", **asking, output_choices=["Paris", "Rome", "Tokyo"], estimate=True)
        assert status == 0 and "Estimate  3 rows on this machine's CPU" in shown
        assert command("run", **asking, output=tmp_path / "out.jsonl", sample=2)[0] == 0
        assert len(read_jsonl(tmp_path / "out.jsonl")) == 2 and servers() == first

        status, shown, _ = command("try", **job, model=EMBEDDER, task="embed", prompt_column="country")
        assert status == 0 and "(384 numbers)" in shown
        assert len(servers()) == 1 and servers() != first

    assert command("engine", "stop")[1] == f"{EMBEDDER}: stopped\n"
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(p.info["cmdline"] or ())
    ]
