"""A constraint as each kind of server can take it. Validation still has every rule that is left out."""

import re
from collections.abc import Callable
from typing import Any

from beam_llm.schemas.arrow import Document

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_CONTROL = re.compile(r"\\\\|\\?[\x00-\x1f]")
_CONTROL_NAMES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}
# An escape, a class, a count, or one character.
_TOKEN = re.compile(r"\\x..|\\u....|\\.|\[(?:\\.|[^\]\\])*\]|\{[0-9]+,?[0-9]*\}|.")
_UNSENDABLE_TOKEN = re.compile(
    r"""
    \\?" | \\[\\nrtfva0] | \\(x|u00)([01].|22|5[cC])  # A character that JSON must escape.
    | \[("|\\["\\nrtfv])+\]                           # A class of only those.
    | \\u[dD][89abAB]..                               # Half of a character.
    | \[\^?\] | \{                                    # A bracket or a brace that Python takes literally.
    """,
    re.VERBOSE,
)


def request_forms(schema: Document) -> list[Document]:
    """The standard field, and then the one that llama.cpp's completions API reads in its place."""
    standard = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return [{"response_format": standard}, {"json_schema": schema}]


def dialects(schema: Document) -> list[Document]:
    """An enforceable schema for xgrammar, then for llama.cpp, then with no patterns at all."""
    best = _rewrite(schema, _for_xgrammar)
    portable = _rewrite(best, _for_llama_cpp)
    return [best, portable, _rewrite(portable, lambda part: _without(part, "pattern"))]


def _rewrite(schema: Any, change: Callable[[Document], Document]) -> Any:
    """Applies `change` to each part that has a type. A field that is called "type" holds a dict."""
    if isinstance(schema, list):
        return [_rewrite(inner, change) for inner in schema]
    if not isinstance(schema, dict) or isinstance(schema.get("enum"), list):
        return schema
    rewritten = {key: _rewrite(inner, change) for key, inner in schema.items()}
    return change(rewritten) if isinstance(schema.get("type"), str) else rewritten


def _without(schema: Document, *keys: str) -> Document:
    return {key: value for key, value in schema.items() if key not in keys}


def _for_xgrammar(schema: Document) -> Document:
    """Under a length xgrammar allows no escape, so the model could write no quote and no newline.

    It matches a pattern against the JSON text, in which a bare quote or newline would break the string.
    """
    kept = _without(schema, "minLength", "maxLength", "pattern")
    pattern = _CONTROL.sub(_escape_control, schema.get("pattern", ""))
    is_sendable = pattern and not any(map(_UNSENDABLE_TOKEN.fullmatch, _TOKEN.findall(pattern)))
    return kept | {"pattern": pattern} if is_sendable else kept


def _escape_control(found: re.Match[str]) -> str:
    last = found[0][-1]
    return found[0] if last == "\\" else _CONTROL_NAMES.get(last, rf"\x{ord(last):02x}")


def _for_llama_cpp(schema: Document) -> Document:
    r"""It refuses `items: false`, and answers with nothing under a pattern that has `\d` or `\-`."""
    if schema.get("items") is False:
        most = min(schema.get("maxItems", float("inf")), len(schema["prefixItems"]))
        return _without(schema, "items") | {"maxItems": most}
    if "pattern" not in schema:
        return schema
    return schema | {"pattern": _TOKEN.sub(lambda found: _as_class(found[0]), schema["pattern"])}


def _as_class(token: str) -> str:
    if token in (r"\D", r"\W", r"\S"):
        return rf'[^{_CLASSES[token[1].lower()]}"\\\x00-\x1f]'
    plain = _ESCAPE.sub(_class_members, token)
    return f"[{plain}]" if token.startswith("\\") else plain


def _class_members(found: re.Match[str]) -> str:
    last = found[0][-1]
    if last.isalnum() or not last.isascii():
        return _CLASSES.get(last, found[0])
    return rf"\x{ord(last):02x}"
