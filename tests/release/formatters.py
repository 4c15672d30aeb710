"""A user's formatters. A stream formatter's code is in its stored fingerprints, so do not edit these."""

import beam_llm

WORDS = 2


@beam_llm.output_formatter(stream=True)
def first_words(row, chunks):
    text = ""
    for chunk in chunks:
        text += chunk.text
        if len(text.split()) >= WORDS:
            break
    return text.strip()


@beam_llm.output_formatter(schema="struct<answers:array<string>,tool:string>")
def every_answer(row, response):
    calls = response.tool_calls
    return {"answers": [choice.text for choice in response.choices], "tool": calls[0].name if calls else None}
