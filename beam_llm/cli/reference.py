"""Writes the reference of options: python -m beam_llm.cli.reference > docs/options.md"""

from collections.abc import Iterator

from beam_llm.cli.flags import default_text, option_groups
from beam_llm.job.spec import EstimateOptions, JobSpec

_INTRODUCTION = """# Options

<!-- Made by: python -m beam_llm.cli.reference > docs/options.md -->

Each option is a keyword of `run_inference`, `preview` and `plan`, a flag of `beam-llm run`, `try` and
`plan`, and a parameter of the Flex templates. The Try group is for `try` and `preview` alone. `Generate`
takes all but the Input, Job, Dataflow and Try groups. The handlers take the Model, Engine and Requests
groups.

- `--input`, `--model` and `--output` are short for `input_source`, `model_name` and `output_table`. A flag
  may have hyphens in place of underscores.
- As a flag, a mapping is JSON. A list is JSON, or the flag repeated; names may also stand between commas.
- Beam's own flags pass through. In Python they go in `pipeline_options`.
- An option that would do nothing is refused, and a misspelt one gets a suggestion.
- Exit status: 0 done, 1 the job failed, 2 wrong usage, configuration or input, 130 interrupted.

| Variable | Sets |
|---|---|
| `BEAM_LLM_API_KEY` | The key for `endpoint` |
| `OPENAI_API_KEY` | Without that, the key for each endpoint that asks for one with HTTP 401 |
| `BEAM_LLM_HOME` | The folder for the CPU engine, models, checkpoints and logs, or else `~/.cache/beam-llm` |
| `BEAM_LLM_VLLM` | The `vllm` program |"""


def reference() -> Iterator[str]:
    yield _INTRODUCTION
    for title, fields in (*option_groups(JobSpec), *option_groups(EstimateOptions)):
        yield f"\n## {title}\n\n| Option | Default | Meaning |\n|---|---|---|"
        for name, field in fields.items():
            default = (
                "required" if field.is_required() else default_text(field) and f"`{default_text(field)}`"
            )
            yield f"| `{name}` | {default} | {field.description} |"


if __name__ == "__main__":
    print(*reference(), sep="\n")
