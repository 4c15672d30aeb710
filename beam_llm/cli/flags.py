"""Command-line flags, made from a spec's options."""

import argparse
import json
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.fields import FieldInfo

from beam_llm.core.options import Options
from beam_llm.tasks.several import with_defaults

_SHORT_NAMES = {"input_source": "input", "model_name": "model", "output_table": "output"}
# Given more than once, these gather their values.
_REPEATABLE = (
    "stop",
    "prefix_delimiters",
    "endpoint",
    "output_choices",
    "field_columns",
    "image_columns",
    "image_hosts",
    "pk_column",
    "keep_columns",
    "partition_by",
)
# A flag for one of a pair replaces the job file's option for the other. `with_defaults` knows a prompt's.
_ALTERNATIVES = (
    {"input_source", "input_query"},
    {"model_version", "model_alias"},
    {"key_fn", "prefix_column"},
)


class _Gather(argparse.Action):
    """One value stays text, which may be JSON or have commas. Several make a list."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: Any = None) -> None:
        if (earlier := getattr(namespace, self.dest, None)) is not None:
            value = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
        setattr(namespace, self.dest, value)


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
    if "input_source" in spec.model_fields and "config" not in without:
        parser.add_argument(
            "--config", metavar="FILE", help="A YAML file of these options. Flags win over it."
        )
    for title, fields in option_groups(spec):
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            if name in without:
                continue
            default = default_text(field)
            text = f"{field.description}{f' Default: {default}' if default else ''}".replace("%", "%%")
            settings: dict[str, Any] = {"metavar": "X", "action": _Gather if name in _REPEATABLE else "store"}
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


def apply_config(parsed: argparse.Namespace, beam_flags: Sequence[str], *specs: type[Options]) -> list[str]:
    """Adds to `parsed` the options of its `--config` that no flag gives. Returns all of Beam's flags.

    The file may hold options of any of `specs`, so that one file serves every command.
    """
    if getattr(parsed, "config", None) is None:
        return list(beam_flags)
    from beam_llm.cli.config import read_config

    fields = {name: field for spec in specs for name, field in spec.model_fields.items()}
    ours, beams = read_config(parsed.config, fields, {v: k for k, v in _SHORT_NAMES.items()})
    flags = {name: value for name, value in vars(parsed).items() if name in fields}
    replaced = set().union(*(names for names in _ALTERNATIVES if names & flags.keys()))
    defaults = {name: value for name, value in ours.items() if name not in replaced}
    vars(parsed).update(with_defaults({"job": flags}, defaults)["job"])
    given = {flag.partition("=")[0] for flag in beam_flags}
    return [
        f"--{name}={each if isinstance(each, str) else json.dumps(each)}"
        for name, value in beams.items()
        if value is not None and f"--{name}" not in given
        for each in (value if isinstance(value, list) else [value])
    ] + list(beam_flags)


def options_of(parsed: argparse.Namespace, spec: type[Options]) -> dict[str, Any]:
    return {name: value for name, value in vars(parsed).items() if name in spec.model_fields}
