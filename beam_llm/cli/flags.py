"""Command-line flags, made from a spec's options."""

import argparse
import json
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.fields import FieldInfo

from beam_llm.core.options import Options

_SHORT_NAMES = {"input_source": "input", "model_name": "model", "output_table": "output"}
# Given more than once, these gather their values.
_REPEATABLE = (
    "stop",
    "prefix_delimiters",
    "endpoint",
    "output_choices",
    "field_columns",
    "pk_column",
    "keep_columns",
    "partition_by",
)


def option_groups(spec: type[Options]) -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """The spec's options under the title of the group that declares them."""
    for group in reversed(spec.__mro__):
        own = {
            name: spec.model_fields[name]
            for name in vars(group).get("__annotations__", ())
            if name in spec.model_fields
        }
        if own and issubclass(group, Options):
            yield group.title, own


def default_text(field: FieldInfo) -> str:
    """A default as a user would write it, or "" if there is none to show."""
    if field.is_required() or field.default in (None, ()):
        return ""
    if isinstance(field.default, str):
        return field.default
    return f"{field.default:g}" if isinstance(field.default, float) else json.dumps(field.default)


def add_flags(parser: argparse.ArgumentParser, spec: type[Options], without: Sequence[str] = ()) -> None:
    for title, fields in option_groups(spec):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if name in without:
                continue
            default = default_text(field)
            text = f"{field.description}{f' Default: {default}' if default else ''}".replace("%", "%%")
            settings: dict[str, Any] = {
                "metavar": "X",
                "action": "append" if name in _REPEATABLE else "store",
            }
            if bool in (field.annotation, *typing.get_args(field.annotation)):
                settings = {"nargs": "?", "const": "true", "metavar": "BOOL"}
            flags = [f"--{each}" for each in (_SHORT_NAMES.get(name), name) if each]
            group.add_argument(*flags, dest=name, help=text, default=argparse.SUPPRESS, **settings)


def with_underscores(arguments: Sequence[str], spec: type[Options]) -> list[str]:
    """`--max-new-tokens` is `--max_new_tokens`."""
    known = {*spec.model_fields, "allow_community_build"}

    def respell(word: str) -> str:
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        return f"--{name}{equals}{value}" if flag.startswith("--") and name in known else word

    return [respell(word) for word in arguments]


def options_of(parsed: argparse.Namespace, spec: type[Options]) -> dict[str, Any]:
    given = {name: value for name, value in vars(parsed).items() if name in spec.model_fields}
    return {name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in given.items()}
