"""Reads the job file of `--config`.

YAML's own typing would make the labels `no` and `007` a boolean and a number. So the option decides
whether a value is text, and only JSON's spellings are anything else.
"""

import json
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import yaml
from pydantic.fields import FieldInfo

from beam_llm.core.errors import ConfigurationError, did_you_mean
from beam_llm.core.texts import read_text
from beam_llm.tasks.several import PROMPT_OPTIONS

_Pair = tuple[str, yaml.Node, yaml.Node]

_MAX_VALUES = 100_000
_PROSE = ("prompt_template", "system_prompt", "chat_template")
_NULLS = ("", "~", "null", "Null", "NULL")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_QUOTE = "Put the text in single quotes, or write | after the colon and the text on indented lines below."
# The cure for a syntax error, by the look of its line. The first that matches is given.
_CURES = {
    r"^ *[\t\xa0]|:[\t\xa0]": "Use plain spaces, not tabs or non-breaking spaces.",
    r"^\s*[\w-]+(\s*=|:\S)|^\s*--\w": 'Write each option as "name: value", with a space after the colon.',
    r'".*\\': "Between double quotes a backslash starts an escape. Use single quotes.",
    r""": +['"]""": "Quotes must enclose the whole text, and a ' between single quotes is written twice.",
    r"\{\{|: .*:( |$)|: +[*&%@`\[{]": _QUOTE,
    r"": "Check the indentation and the quotes, there and on the lines above.",
}


def read_config(
    path: str, fields: Mapping[str, FieldInfo], short_names: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our options in the file, and Beam's. `short_names` gives the options that those names stand for."""
    try:
        return _ConfigFile(path, fields, short_names).read()
    except RecursionError:
        raise ConfigurationError(f"{path} is nested too deeply, or a value contains itself.") from None


class _ConfigFile:
    def __init__(self, path: str, fields: Mapping[str, FieldInfo], short_names: Mapping[str, str]) -> None:
        self._path, self._fields, self._short_names = path, fields, short_names
        self._text = f"{read_text(path, 'config')}\n"
        self._values_read = 0

    def read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            root = yaml.compose(self._text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            # An open quote or bracket is noticed far below the line that has it.
            is_open = re.search("quoted scalar|flow|simple key", error.context or "")
            mark = error.context_mark if is_open else error.problem_mark
            if "single document" in (error.context or ""):
                self._refuse(mark, "a second document starts here. Keep one job in a file.")
            self._refuse_syntax(mark, str(error.problem))
        except yaml.reader.ReaderError as error:
            raise ConfigurationError(f"{self._path} is not text: it has U+{error.character:04X}.") from None
        if root is None:
            raise ConfigurationError(
                f'{self._path} is empty. Write an option on each line, as "model: NAME".'
            )
        ours, beams = {}, {}
        for name, key, node in self._pairs(root, are_options=True):
            if name in self._fields:
                ours[name] = self._option(name, node)
            else:
                pairs = (
                    self._pairs(node, are_options=True) if name == "pipeline_options" else [(name, key, node)]
                )
                for flag, key, node in pairs:
                    self._check_beam_name(flag, key)
                    beams[flag] = self._value(node, is_text=True)
        if "runner" in beams:
            ours.setdefault("runner", beams.pop("runner"))
        return ours, beams

    def _option(self, name: str, node: yaml.Node) -> Any:
        if name == "prompts" and isinstance(node, yaml.MappingNode):
            return {column: self._prompt(options) for column, _, options in self._pairs(node)}
        kinds = set(_leaf_types(self._fields[name].annotation))
        is_scalar = isinstance(node, yaml.ScalarNode)
        value = self._value(node, is_text=is_scalar if Any in kinds else str in kinds)
        if name in _PROSE:
            if not is_scalar:
                self._refuse(node.start_mark, f"YAML takes this {name} for a mapping or a list. {_QUOTE}")
            if _is_plain(node) and re.match(r" +#(\S|.*\{\{)", self._text[node.end_mark.index :]):
                self._refuse(node.end_mark, f'"#" starts a comment, which would cut {name} short. {_QUOTE}')
            if getattr(node, "style", None) in ("|", ">"):  # As a `_file` option would read it.
                return value.removesuffix("\n")
        return value

    def _prompt(self, node: yaml.Node) -> dict[str, Any]:
        """Whether a known option may be a prompt's own is for the spec to say."""
        options = {}
        for name, key, value in self._pairs(node, are_options=True):
            if name not in self._fields:
                self._refuse(key.start_mark, f'unknown option "{name}".{did_you_mean(name, PROMPT_OPTIONS)}')
            options[name] = self._option(name, value)
        return options

    def _value(self, node: yaml.Node, *, is_text: bool, is_item: bool = False) -> Any:
        self._check_node(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, is_text=is_text, is_item=True) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            values = {}
            for name, _, each in self._pairs(node):
                if not is_text and _is_plain(each) and each.value.lower() in ("yes", "no", "on", "off"):
                    cure = "Write true or false, or put it in quotes."
                    self._refuse(each.start_mark, f"{each.value} may be a boolean or text. {cure}")
                values[name] = self._value(each, is_text=is_text)
            return values
        text = node.value
        if not _is_plain(node):
            return text
        if re.fullmatch("(?s)[“‘„].*[”’“]", text):
            self._refuse(node.start_mark, "curly quotes would be part of the text. Use straight ones.")
        if text in _NULLS and not (is_text and is_item):
            return None
        is_json = text.lower() in ("true", "false") or _NUMBER.fullmatch(text)
        return json.loads(text.lower()) if is_json and not is_text else text

    def _pairs(self, node: yaml.Node, are_options: bool = False) -> list[_Pair]:
        """A mapping's names, keys and values, with those that `<<` merges in."""
        self._check_node(node)
        if not isinstance(node, yaml.MappingNode):
            self._refuse(node.start_mark, 'expected lines of "name: value", with a space after each colon.')
        merged: dict[str, _Pair] = {}
        own: dict[str, _Pair] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._refuse(key.start_mark, f'"{{" starts a mapping in YAML. {_QUOTE}')
            if (name := key.value) == "<<":
                for each in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= {pair[0]: pair for pair in self._pairs(each, are_options)}
                continue
            if name.startswith("\xa0"):
                self._refuse_syntax(key.start_mark, "it is indented with a non-breaking space")
            if are_options:
                name = name.lstrip("-").replace("-", "_")
                name = self._short_names.get(name, name)
            if name in own:
                self._refuse(key.start_mark, f"{name} is already on line {own[name][1].start_mark.line + 1}.")
            own[name] = name, key, value
        return list((merged | own).values())

    def _check_node(self, node: yaml.Node) -> None:
        self._values_read += 1
        if self._values_read > _MAX_VALUES:
            raise ConfigurationError(f"{self._path} has over {_MAX_VALUES:,} values, counting its aliases.")
        if node.tag.removeprefix("tag:yaml.org,2002:") not in ("str", "seq", "map"):
            self._refuse(node.start_mark, f'"!" starts a tag in YAML, and a job file takes none. {_QUOTE}')

    def _check_beam_name(self, name: str, key: yaml.Node) -> None:
        from beam_llm.job.beam_options import beam_option_names

        if name not in beam_option_names():
            known = [*self._fields, *self._short_names, "pipeline_options", *beam_option_names()]
            self._refuse(key.start_mark, f'unknown option "{name}".{did_you_mean(name, known)}')

    def _refuse_syntax(self, mark: Any, problem: str) -> NoReturn:
        """The line itself is not shown, since it may hold a secret."""
        line = self._text[mark.index - mark.column :].partition("\n")[0]
        cure = next(cure for look, cure in _CURES.items() if re.search(look, line))
        self._refuse(mark, f"not valid YAML ({problem}). {cure}")

    def _refuse(self, mark: Any, message: str) -> NoReturn:
        raise ConfigurationError(f"{self._path}, line {mark.line + 1}: {message}") from None


def _is_plain(node: yaml.Node) -> bool:
    """Whether it is a scalar with no quotes."""
    return isinstance(node, yaml.ScalarNode) and not node.style


def _leaf_types(annotation: Any) -> Iterator[Any]:
    if not (arguments := typing.get_args(annotation)) and isinstance(annotation, type):
        yield annotation
    for argument in arguments:
        yield from _leaf_types(argument)
