"""A trial request that finds, before any row is paid for, a setting that would fail every row."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

from beam_llm.core import progress
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.request import encode
from beam_llm.core.response import first_choice
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import ROUTES, Call, Reply
from beam_llm.schemas import OutputSchema
from beam_llm.tasks.columns import missing_answer
from beam_llm.tasks.prompts import Prompter

# Left to itself, no model answers this with the start of a valid value.
PROMPT = "Write one plain sentence about the sea."
_TOKENS_OF_A_START = 24
_TOKENS_OF_A_SENTENCE = 128
THINKING_SWITCHES = ("chat_template_kwargs", "reasoning_effort")

_lock = threading.Lock()
_outcomes: weakref.WeakKeyDictionary[Engine, dict[bytes, Mapping[str, Any]]] = weakref.WeakKeyDictionary()


def run_canary(engine: Engine, prompter: Prompter, schema: OutputSchema | None) -> Mapping[str, Any]:
    """The first form of the schema's constraint that every server enforces. Empty without a schema.

    The servers are asked once in a process. Raises `ConfigurationError` if no form gets an answer.
    """
    thinks = engine.spec.reasoning_parser is not None
    if not (schema or (thinks and prompter.api == "chat")):
        return {}
    body = {**trial_request(prompter, schema, thinks), "model": engine.spec.options.model_name}
    key = encode([body, schema and schema.constraint])
    with _lock:
        outcomes = _outcomes.setdefault(engine, {})
        if key not in outcomes:
            problems: list[str] = []
            for form in schema.constraint_forms() if schema else [{}]:
                if "json_schema" in form and prompter.api == "chat":
                    continue  # Only llama.cpp's completions API needs it.
                replies = engine.send_to_each(Call(ROUTES[prompter.api], encode(body | form)))
                problem = next(filter(None, (_judge(reply, schema, thinks) for reply in replies)), None)
                if problem is None:
                    outcomes[key] = form
                    break
                problems.append(problem)
            else:
                raise ConfigurationError(problems[0])
            if schema and (loss := schema.loss_in(form)):
                progress.warn(loss)
        return outcomes[key]


def trial_request(prompter: Prompter, schema: OutputSchema | None, thinks: bool) -> dict[str, Any]:
    fields = prompter.fields
    # A system prompt can switch thinking on or off.
    system = [{"role": "system", "content": prompter.system.source}] if thinks and prompter.system else []
    messages = [*system, {"role": "user", "content": PROMPT}]
    if schema:
        limit = fields["max_tokens"] if thinks else min(fields["max_tokens"], _TOKENS_OF_A_START)
    else:
        limit = _TOKENS_OF_A_SENTENCE
    return {
        **({"messages": messages} if prompter.api == "chat" else {"prompt": PROMPT}),
        **{name: fields[name] for name in THINKING_SWITCHES if name in fields},
        "temperature": 0,
        "max_tokens": limit,
    }


def _judge(reply: Reply, schema: OutputSchema | None, thinks: bool) -> str | None:
    """What is wrong with the reply, if anything."""
    if reply.error:
        # Without a schema, a refusal says nothing about the parser, and refused rows cost nothing.
        return f"The server refused a trial request with output_schema: {reply.error}" if schema else None
    choice = first_choice(reply.body or {})
    # A reply that is cut off while it thinks shows nothing either way. Every row is checked all the same.
    if choice.finish_reason != "length":
        if choice.reasoning and missing_answer(choice):
            return (
                "The server took a whole trial answer for thinking, so its reasoning parser does not fit "
                'this model and prompt. Set reasoning_parser="none", or set enable_thinking in '
                "chat_template_kwargs. With endpoint, start the server without --reasoning-parser."
            )
        if error := missing_answer(choice):
            return f"A trial request got no answer: {error.message} Check model_name and the server's log."
        if schema and not choice.text.strip():
            return "A trial request with output_schema got an empty answer. Check the server's log."
    if schema and choice.text and not schema.could_start(choice.text):
        return (
            f"The server ignores output_schema: a trial request was answered with {choice.text[:80]!r}. "
            "Use a server that supports response_format with json_schema"
            + (', or try reasoning_parser="none".' if thinks else ".")
        )
    return None
