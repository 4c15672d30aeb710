"""The `plan` command."""

import argparse

from beam_llm.cli.flags import options_of
from beam_llm.cli.terminal import ProgressConsole
from beam_llm.job.spec import JobSpec


def plan_command(parsed: argparse.Namespace) -> None:
    """Show what a run would send and compute. Needs no GPU and no weights, and writes nothing."""
    with ProgressConsole().spinner("Reading the input"):
        from beam_llm.job.plan import plan

        result = plan(**options_of(parsed, JobSpec), pipeline_options=parsed.beam_flags)
    print(result)
