"""The lines of an OpenAI batch file, and of its results."""

from tests.support.jobs import read_jsonl

BATCH = {"input_format": "openai_batch"}


def line(custom_id, text, api="chat/completions", **fields):
    """A field that is None is left out."""
    prompts = {
        "chat/completions": {"messages": [{"role": "user", "content": text}], "temperature": 0},
        "completions": {"prompt": text, "temperature": 0},
        "embeddings": {"input": text},
    }
    body = {name: value for name, value in (prompts[api] | fields).items() if value is not None}
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{api}", "body": body}


def read_results(path):
    lines = read_jsonl(path)
    results = {each["custom_id"]: each for each in lines}
    assert len(results) == len(lines)
    return results


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]
