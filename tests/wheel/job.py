"""Uses an installed wheel that has no extras. `run.sh` starts it, beside a copy of the stand-in server."""

import importlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pydantic
from stand_in import MODEL, StandIn

import beam_llm

NOT_IMPORTABLE = ("beam_llm.__main__", "beam_llm.models.registry", "beam_llm.core.stores.s3")


class Ticket(pydantic.BaseModel):
    team: str
    minutes: int


def describe(row, response):
    return {**response.parsed, "team": f"{response.parsed['team']} ({row['prompt']})"}


def main():
    assert Path(beam_llm.__file__).is_relative_to(sys.prefix), beam_llm.__file__
    for module in pkgutil.walk_packages(beam_llm.__path__, "beam_llm."):
        if module.name not in NOT_IMPORTABLE:
            importlib.import_module(module.name)
    subprocess.run([Path(sys.executable).with_name("beam-llm"), "--version"], check=True)

    with StandIn() as server:
        server.intercept = lambda body, request: {"content": '{"team":"billing","minutes":5}'}
        options = {"endpoint": server.url, "output_schema": Ticket, "output_formatter": describe}
        beam_llm.run_inference([{"prompt": "refund"}], MODEL, "out.jsonl", report="report.html", **options)
        try:
            beam_llm.run_inference("s3://bucket/in.jsonl", MODEL, "other.jsonl", **options)
        except beam_llm.ConfigurationError as error:
            refusal = str(error)

    row = json.loads(Path("out.jsonl").read_text())
    assert row["model_output"] == {"team": "billing (refund)", "minutes": 5}, row
    assert "billing (refund)" in Path("report.html").read_text()
    assert "extra `s3`" in refusal, refusal
    print("The wheel runs a job with no extras.")


if __name__ == "__main__":
    main()
