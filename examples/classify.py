"""Classification with confidence: a CSV of tickets in, a label and each label's probability out."""

from pathlib import Path

import beam_llm

TEMPLATE = """Which team should handle this support ticket? The teams are {{ output_choices | join(", ") }}.

Ticket: {{ text }}"""


def main(output="out/teams.jsonl", **options):
    run = beam_llm.run_inference(
        Path(__file__).parent / "data/tickets.csv",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        output,
        prompt_template=TEMPLATE,
        output_choices=["billing", "shipping", "account"],
        choice_probabilities=True,
        pk_column="id",
        **options,
    )
    print(f"Wrote {run.get_result()['rows']} rows to {run.output_table}")


if __name__ == "__main__":
    main()
