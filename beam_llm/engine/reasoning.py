"""Chooses vLLM's reasoning parser, from the model's family and from the prompt that its template renders."""

import json
from collections.abc import Mapping
from typing import Any

from beam_llm.core.errors import ConfigurationError, RowError

# By the start of config.json's model_type; the first match wins.
_FAMILY_PARSERS = {
    "qwen3": "qwen3",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "glm4_moe": "glm45",
    "gpt_oss": "openai_gptoss",
    "gemma4": "gemma4",
    "seed_oss": "seed_oss",
    "hunyuan_v1_moe": "hunyuan_a13b",
    "minimax_m2": "minimax_m2",
    "kimi_k2": "kimi_k2",
}
# These parsers take all text before `</think>` for thinking, whatever the prompt is, unless the
# request sets one of these template variables to false.
_OFF_SWITCHES = {
    "deepseek_r1": (),
    "minimax_m2": (),
    "qwen3": ("enable_thinking",),
    "glm45": ("enable_thinking", "thinking"),
    "kimi_k2": ("enable_thinking", "thinking"),
}
# These are also chosen for models that never think, whose templates handle thinking in earlier turns.
_MAY_NEVER_THINK = ("deepseek_r1", "qwen3")


def family_parser(config: Mapping[str, Any], chat_template: str) -> str | None:
    """The parser for the model's way of thinking, if its template mentions any.

    Fingerprints hold the result, so it must not change for a model that has been run.
    """
    if not any(mark in chat_template for mark in ("think", "reasoning")):
        return None
    # R1 and its distillations keep their base model's type, and always think.
    if "<｜Assistant｜><think>" in chat_template and "thinking" not in chat_template:
        return "deepseek_r1"
    model_type = str(config.get("model_type", ""))
    by_family = (parser for family, parser in _FAMILY_PARSERS.items() if model_type.startswith(family))
    return next(by_family, "deepseek_r1" if "<think>" in chat_template else None)


def could_swallow_answers(
    parser: str, chat_template: str, defaults: Any, system: str | None, fields: Mapping[str, Any]
) -> bool:
    """True if `parser` waits for the end of thinking that the rendered prompt gives no sign of.

    `defaults` are the server's template variables, and `system` and `fields` are the request's.
    """
    if parser not in _OFF_SWITCHES:
        return False
    from beam_llm.engine.chat_template import ChatTemplate  # Jinja is slow to load.

    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": "Hi"})
    try:
        variables = _template_variables(defaults, fields)
        switches = [variables[name] for name in _OFF_SWITCHES[parser] if name in variables]
        if switches and not any(switches):
            return False
        template = ChatTemplate(chat_template, {"bos_token": "", "eos_token": ""})
        prompt, switched_off = (
            template.render(messages, {**fields, "chat_template_kwargs": {**variables, **changes}})
            for changes in ({}, {"enable_thinking": False, "thinking": False})
        )
    except (ConfigurationError, RowError, TypeError, ValueError):
        return False  # The trial request will show whether the parser fits.
    if prompt.rstrip().endswith("</think>"):
        return True
    # A model that opens its thinking by itself is known by its switch to turn that off.
    return parser in _MAY_NEVER_THINK and "<think>" not in prompt and prompt == switched_off


def _template_variables(defaults: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Merges them as vLLM does, which also derives `enable_thinking` from `reasoning_effort`."""
    effort = fields.get("reasoning_effort")
    return {
        **(json.loads(defaults) if isinstance(defaults, str) else defaults or {}),
        **({} if effort is None else {"enable_thinking": effort != "none"}),
        **(fields.get("chat_template_kwargs") or {}),
    }
