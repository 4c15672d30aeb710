"""Appends that the release committed or left unfinished."""

import hashlib
import json
from typing import NamedTuple

import beam_llm
from tests.release.server import MODEL
from tests.release.support import read_delta, read_jsonl, write_prompts

RUN_ID = "night-1"
PROMPTS = ["Q: one", "Q: two"]
UNANSWERED = ["Q: wait 1", "Q: wait 2"]
OUTPUTS = {"jsonl": "{}/out.jsonl", "shards": "{}/out-*.parquet", "delta": "delta:{}/out"}
PROJECT, DATASET, TABLE = "test-project", "release", "answers"


def append(output, server, prompts=PROMPTS, **options):
    rows = [{"prompt": prompt} for prompt in prompts]
    run = beam_llm.run_inference(
        rows, MODEL, output, endpoint=server.url, table_operation="append", **options
    )
    return run.get_result()


def _digest(*names):
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:20]


class Unfinished(NamedTuple):
    """An append that was stopped before its commit. The names of its files are digests of its paths."""

    output: str
    has_named_checkpoint: bool
    options: dict
    prompter: str
    """The text that stood for the run's prompt and sampling options."""

    def checkpoint(self, folder, home):
        if self.has_named_checkpoint:
            return folder / "checkpoint"
        return home / "checkpoints" / _digest(f"{folder}/in.jsonl", MODEL, self.output.format(folder), False)

    def record(self, folder, home):
        places = f"{folder}/in.jsonl", self.output.format(folder)
        name = _digest(*places, "append", ENGINE_KEY, self.prompter, "model_output", None)
        return self.checkpoint(folder, home) / "v1" / "runs" / f"{name}.json"

    def launch(self, folder, server, **more):
        named = {"checkpoint_path": str(folder / "checkpoint")} if self.has_named_checkpoint else {}
        return beam_llm.run_inference(
            write_prompts(folder / "in.jsonl", *PROMPTS, *UNANSWERED),
            MODEL,
            self.output.format(folder),
            endpoint=server.url,
            table_operation="append",
            **{**named, **self.options, **more},
        )

    def rows(self, folder):
        return read_delta(folder / "out") if "delta:" in self.output else read_jsonl(folder / "out.jsonl")


ENGINE_KEY = "ff5c499c98ff60f312448392"
UNFINISHED = {
    "default_checkpoint": Unfinished(
        OUTPUTS["jsonl"],
        False,
        {},
        "Prompter(api='chat', fields={'max_tokens': 512, 'temperature': 0.0}, prompt_column='prompt', "
        "messages_column=None, params_column=None, template=None, system=None)",
    ),
    "named_checkpoint": Unfinished(
        OUTPUTS["delta"],
        True,
        {
            "prompt_template": "{{ prompt }}",
            "system_prompt": "Be brief.",
            "output_choices": ["yes", "no"],
            "temperature": 0.5,
            "stop": "END",
            "seed": 1,
        },
        "Prompter(api='chat', fields={'max_tokens': 512, 'temperature': 0.5, 'seed': 1, 'stop': "
        "('END',), 'structured_outputs': {'choice': ['yes', 'no']}}, prompt_column='prompt', "
        "messages_column=None, params_column=None, template=Template(source='{{ prompt }}', "
        "option='prompt_template', constants={'output_schema': 'yes, no', 'output_choices': ['yes', "
        "'no']}), system=Template(source='Be brief.', option='system_prompt', "
        "constants={'output_schema': 'yes, no', 'output_choices': ['yes', 'no']}))",
    ),
}
