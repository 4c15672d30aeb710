"""Finds the tokens that start each choice, and checks that a server's first token can tell them apart."""

import math
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from beam_llm.core.errors import ConfigurationError
from beam_llm.core.request import encode
from beam_llm.core.response import LOWEST_LOGPROB, first_choice
from beam_llm.engine.client import Engine
from beam_llm.engine.wire import ROUTES, Call, Reply, Route
from beam_llm.tasks.canary import trial_request
from beam_llm.tasks.prompts import Prompter

MAX_TOKEN_IDS = 128
"""vLLM's limit on `logprob_token_ids`."""
_LONGEST_PART = 12
# vLLM serves this beside /v1, not under it.
_TOKENIZE = Route("/../tokenize", {"prompt": "Hi"})
_TOKENS_TO_SHOW_THINKING = 4
# Such as <think>, [THINK], <seed:think> and <|channel|>.
_THINKING_TAG = r"[<\[◁][\w|:]*(?:think|channel)[\w|]*[>\]▷]"
_OR_GO_WITHOUT = "or leave out choice_probabilities."


@dataclass(frozen=True)
class LabelTokens:
    ids: dict[str, list[int]]
    """For each choice, the tokens that start it."""
    json_members: bytes
    """The request fields that ask for those tokens' log-probabilities, without braces."""

    def choice_logprobs(self, body: dict[str, Any]) -> dict[str, float] | None:
        """Normalized over the choices. None if the reply does not have them all.

        A choice counts as its likeliest token, as in greedy constrained decoding. Sums over a choice's
        tokens would pick another label in close cases.
        """
        found = {token.token: token.logprob for step in first_choice(body).logprobs[:1] for token in step.top}
        try:
            best = {
                choice: max(found[f"token_id:{each}"] for each in ids) for choice, ids in self.ids.items()
            }
        except KeyError:
            return None
        if (highest := max(best.values())) <= LOWEST_LOGPROB:
            return None
        total = highest + math.log(math.fsum(math.exp(each - highest) for each in best.values()))
        return {choice: value - total for choice, value in best.items()}


_lock = threading.Lock()
_found: weakref.WeakKeyDictionary[Engine, dict[bytes, LabelTokens]] = weakref.WeakKeyDictionary()


def check_choices(choices: Sequence[str]) -> None:
    """Refuses what can be told without a tokenizer."""
    if len(choices) > MAX_TOKEN_IDS:
        raise ConfigurationError(
            f"choice_probabilities takes at most {MAX_TOKEN_IDS} choices, and output_choices has "
            f"{len(choices)}. Classify in two rounds, {_OR_GO_WITHOUT}"
        )
    _check_distinct(choices, [choice.partition(" ")[0] for choice in choices])


def label_tokens(engine: Engine, prompter: Prompter, choices: Sequence[str]) -> LabelTokens:
    """The servers are asked once in a process. Raises `ConfigurationError` if they cannot give labels."""
    trial = {**trial_request(prompter, None, thinks=True), "model": engine.spec.options.model_name}
    key = encode([trial, choices])
    with _lock:
        found = _found.setdefault(engine, {})
        if key not in found:
            ids = _find_ids(engine, choices)
            every = [each for own in ids.values() for each in own]
            fields = {
                "logprobs": True if prompter.api == "chat" else 0,
                "logprob_token_ids": every,
                "return_tokens_as_token_ids": True,
            }
            tokens = LabelTokens(ids, encode(fields)[1:-1])
            _try_servers(engine, ROUTES[prompter.api], trial | fields, tokens)
            found[key] = tokens
        return found[key]


def _find_ids(engine: Engine, choices: Sequence[str]) -> dict[str, list[int]]:
    """Each choice's own first token, the same after a space, and the shorter ones that start no other.

    The last two kinds count for all choices or for none, so that the limit favours no choice.
    """
    parts = {c: [space + c[:end] for space in ("", " ") for end in range(1, _LONGEST_PART)] for c in choices}
    first = _first_tokens(engine, {text for c in choices for text in (c, f" {c}", *parts[c])})
    if odd := [choice for choice in choices if choice not in first]:
        raise ConfigurationError(
            f"choice_probabilities finds no first token for {odd[0]!r}. "
            f"Start that choice with a letter or a digit, {_OR_GO_WITHOUT}"
        )
    _check_distinct(choices, [first[choice] for choice in choices])
    owners = {first[choice]: choice for choice in choices}

    spaced = {first[f" {choice}"]: choice for choice in choices if f" {choice}" in first}
    if len(owners | spaced) == 2 * len(choices) <= MAX_TOKEN_IDS:
        owners |= spaced
    else:
        parts = {choice: [part for part in own if part[0] != " "] for choice, own in parts.items()}

    started = defaultdict(set)
    for choice, own in parts.items():
        for part in first.keys() & own:
            started[first[part]].add(choice)
    shorter = {token: own.pop() for token, own in started.items() if len(own) == 1}
    if len(shorter | owners) <= MAX_TOKEN_IDS:
        owners = shorter | owners
    return {choice: sorted(token for token in owners if owners[token] == choice) for choice in choices}


def _first_tokens(engine: Engine, texts: Iterable[str]) -> dict[str, int]:
    """Each text's first token at the start of a line, unless it merges with the line break.

    At the very start of its input, SentencePiece would add a space.
    """
    texts = ["", *texts]
    fields = {"model": engine.spec.options.model_name, "add_special_tokens": False}
    calls = [Call(_TOKENIZE, encode({"prompt": f"\n{text}", **fields})) for text in texts]
    replies: dict[int, Reply] = {}
    try:
        engine.submit(calls, replies.__setitem__).result()
    except ConfigurationError as error:
        raise _needs_vllm(f"cannot tokenize ({error})") from None
    tokens: list[list[int]] = []
    for _, reply in sorted(replies.items()):
        ids = (reply.body or {}).get("tokens")
        if not (ids and isinstance(ids, list) and all(type(each) is int for each in ids)):
            raise _needs_vllm(f"cannot tokenize ({reply.error or str(reply.body)[:200]})")
        tokens.append(ids)
    size = len(line_break := tokens[0])
    pairs = zip(texts, tokens, strict=True)
    return {text: ids[size] for text, ids in pairs if ids[:size] == line_break and ids[size:]}


def _try_servers(engine: Engine, route: Route, body: dict[str, Any], tokens: LabelTokens) -> None:
    is_chat = "messages" in body
    extra = {"max_tokens": _TOKENS_TO_SHOW_THINKING, "skip_special_tokens": False, "return_prompt_text": True}
    for reply in engine.send_to_each(Call(route, encode(body | (extra if is_chat else {"max_tokens": 1})))):
        if reply.body is None:
            raise _needs_vllm(f"refused a trial request ({reply.error})")
        if is_chat and _thinks(reply.body):
            raise ConfigurationError(
                "choice_probabilities reads the model's first token, but this model thinks before it "
                'answers. Set chat_template_kwargs={"enable_thinking": false}, use a model that does not '
                f"think, {_OR_GO_WITHOUT}"
            )
        if tokens.choice_logprobs(reply.body) is None:
            raise _needs_vllm("ignores logprob_token_ids")


def _thinks(body: dict[str, Any]) -> bool:
    """Without a reasoning parser, the tag is at the answer's start or at the prompt's end."""
    choice, prompt_end = first_choice(body), str(body.get("prompt_text")).rstrip()[-20:]
    return bool(
        choice.reasoning
        or re.match(_THINKING_TAG, choice.text.lstrip(), re.IGNORECASE)
        or ("channel" not in prompt_end and re.search(f"{_THINKING_TAG}$", prompt_end, re.IGNORECASE))
    )


def _check_distinct(choices: Sequence[str], starts: Sequence[object]) -> None:
    seen: dict[object, str] = {}
    for choice, start in zip(choices, starts, strict=True):
        if (other := seen.setdefault(start, choice)) != choice:
            raise ConfigurationError(
                f'choice_probabilities reads one token, but "{other}" and "{choice}" start with the same '
                f"one. Rename one, or use letters and say in the prompt what they mean, {_OR_GO_WITHOUT}"
            )


def _needs_vllm(problem: str) -> ConfigurationError:
    return ConfigurationError(
        f"The server {problem}, so it cannot give choice_probabilities. Use a recent vLLM whose /tokenize "
        f"can be reached, {_OR_GO_WITHOUT}"
    )
