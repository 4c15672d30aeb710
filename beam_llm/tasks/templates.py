"""Prompt templates: sandboxed Jinja2, in which a row's values are data and never code."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, MappingView
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jinja2
from jinja2 import meta, nodes

from beam_llm.core.errors import ConfigurationError, RowError, did_you_mean
from beam_llm.tasks.limits import Budget
from beam_llm.tasks.sandbox import Sandbox, check_printable
from beam_llm.tasks.values import for_template

_ROW = "row"
_FIELDS = "fields"
_LINE_BREAK = re.compile("\r\n|[\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")
_SELF = "_self_column"


class _Null(jinja2.StrictUndefined):
    """A null column. A template may test it or give it a default, but not print it as "None"."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return other is not None

    __hash__ = jinja2.StrictUndefined.__hash__  # type: ignore[assignment]


class _Environment(Sandbox):
    """On an object, `order.items` is a field, present or not. Only `order.items()` is the method."""

    def parse(self, source: str, *args: Any, **kwargs: Any) -> nodes.Template:
        tree = super().parse(source, *args, **kwargs)
        for call in tree.find_all(nodes.Call):
            if isinstance(method := call.node, nodes.Getattr):
                name = nodes.Const(method.attr)
                call.node = nodes.Filter(method.node, "<method>", [name], [], None, None, lineno=call.lineno)
        if not tree.find(nodes.Block):  # Jinja's own `self` serves only to repeat a block.
            for node in tree.find_all(nodes.Name):
                node.name = _SELF if node.name == "self" else node.name
        return tree.set_environment(self)  # type: ignore[return-value]

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, Mapping):
            return _or_null(attribute, self.getitem(obj, attribute))
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        # Python's own names go on to the sandbox, which refuses the template.
        is_field = isinstance(argument, str) and not argument.startswith("__")
        if is_field and isinstance(obj, Mapping) and argument not in obj:
            return self.undefined(f'there is no field "{argument}"')
        return super().getitem(obj, argument)

    def get_method(self, obj: Any, name: str) -> Any:
        return super().getattr(obj, name)


def _or_null(name: str, value: Any) -> Any:
    if value is None:
        return _Null(f'"{name}" is null. To allow that, write {{{{ {name} | default("") }}}}')
    return value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML, which a model should not have to read."""
    if isinstance(value, jinja2.Undefined) and not isinstance(value, _Null):
        return str(value)  # Raises.
    return json.dumps(
        None if isinstance(value, _Null) else value, ensure_ascii=False, default=str, indent=indent
    )


def _printed(value: Any) -> Any:
    if value is None:
        raise jinja2.UndefinedError("it prints a null value")
    if isinstance(value, Iterator | MappingView):  # As `map` and `values()` give.
        value = check_printable(list(value))  # type: ignore[arg-type]
    return _to_json(value) if isinstance(value, dict | list) else value


def _drop_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_drop_nulls, value)) if isinstance(value, list) else value


_ENVIRONMENT = _Environment(
    _printed,
    {"tojson": _to_json, "drop_nulls": _drop_nulls},
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters["<method>"] = _ENVIRONMENT.get_method
_ENVIRONMENT.tests["none"] = lambda value: value is None or isinstance(value, _Null)
# A column may be called `range` or `namespace`; a prompt must also be the same on every run.
_FUNCTIONS = {name: _ENVIRONMENT.globals[name] for name in ("range", "dict", "namespace")}
_ENVIRONMENT.globals.clear()


@dataclass(frozen=True)
class Template:
    """`{{ column }}` is a column, and `{{ row["any name"] }}` one whose name is not an identifier."""

    source: str
    option: str
    """The option that it came from, for messages."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    # Not in the repr, which names stored run records.
    field_columns: tuple[str, ...] = field(default=(), repr=False)
    """The columns that `{{ fields }}` shows. If there are none, `fields` is a column like any other."""

    def with_fields(self, columns: tuple[str, ...]) -> Self:
        """Unchanged if it has no `{{ fields }}`."""
        self.columns()  # Explains a syntax error.
        has_fields = _FIELDS in meta.find_undeclared_variables(_ENVIRONMENT.parse(self.source))
        return replace(self, field_columns=columns) if has_fields else self

    def columns(self) -> list[str]:
        """The columns that it uses, in order. Raises `ConfigurationError` if it is not a template."""
        try:
            tree = _ENVIRONMENT.parse(self.source)
            _compile(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigurationError(
                f"{self.option}, line {error.lineno}: {error.message} Write a column as {{{{ name }}}} or "
                '{{ row["any name"] }}, and put literal braces inside {% raw %}...{% endraw %}.'
            ) from None
        free = meta.find_undeclared_variables(tree) - self.constants.keys()
        free -= {call.node.name for call in tree.find_all(nodes.Call) if _is_name(call.node, *_FUNCTIONS)}  # type: ignore[attr-defined]
        names: list[str] = []
        for node in tree.find_all((nodes.Name, nodes.Getitem, nodes.Getattr)):
            if self.field_columns and _FIELDS in free and _is_name(node, _FIELDS):
                names += self.field_columns
            elif isinstance(node, nodes.Name) and node.name in free - {_ROW}:
                names.append("self" if node.name == _SELF else node.name)
            elif isinstance(node, nodes.Getitem) and _ROW in free and _is_name(node.node, _ROW):
                names += [node.arg.value] if isinstance(node.arg, nodes.Const) else []
            elif isinstance(node, nodes.Getattr) and _ROW in free and _is_name(node.node, _ROW):
                names.append(node.attr)
        return list(dict.fromkeys(names))

    def is_constant(self) -> bool:
        return not meta.find_undeclared_variables(_ENVIRONMENT.parse(self.source)) - self.constants.keys()

    def reads_whole_row(self) -> bool:
        """Whether it uses `row`, through which it can reach columns that it does not name."""
        return _ROW in meta.find_undeclared_variables(_ENVIRONMENT.parse(self.source))

    def render(self, values: Mapping[str, Any]) -> str:
        """Raises `RowError`."""
        template, names = _compile(self.source)
        variables = dict(_FUNCTIONS)
        try:
            for variable, name in names:
                if name == _FIELDS and self.field_columns:
                    variables[_FIELDS] = self._field_lines(values)
                elif name in values:
                    value = values[name]
                    variables[variable] = value if type(value) is str else _or_null(name, for_template(value))
                elif name == _ROW:
                    variables[_ROW] = _Row(for_template(dict(values)))
            return _ENVIRONMENT.render(template, {**variables, **self.constants})
        except jinja2.exceptions.SecurityError as error:
            raise ConfigurationError(f"{self.option} is not allowed to do this: {error}") from None
        except Exception as error:  # Filters raise whatever a row's values make them raise.
            missing = re.fullmatch(r"'(\w+)' is undefined", str(error))
            hint = did_you_mean(missing[1], map(str, values)) if missing else ""
            raise RowError("invalid_input", f"{self.option}: {error}{'.' if hint else ''}{hint}") from None

    def _field_lines(self, values: Mapping[str, Any]) -> str:
        if values.keys().isdisjoint(self.field_columns):
            raise ValueError("the row has none of field_columns")
        return "\n".join([field_line(name, values.get(name)) for name in self.field_columns])


def field_line(name: str, value: Any) -> str:
    """`name: value` on one line, so that no value can pass for another field. A null is the label alone."""
    if type(value) is not str:
        Budget().check_printable(value := for_template(value))
        value = "" if value is None else str(_printed(value))
    line = f"{name}: {value}" if value else f"{name}:"
    return line if line.isprintable() else _LINE_BREAK.sub(r"\\n", line)


class _Row(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _or_null(name, super().__getitem__(name))


def _is_name(node: nodes.Node, *names: str) -> bool:
    return isinstance(node, nodes.Name) and node.name in names


@functools.lru_cache(maxsize=64)
def _compile(source: str) -> tuple[jinja2.Template, list[tuple[str, str]]]:
    """The template, and each variable that it takes with the name of its column."""
    free = meta.find_undeclared_variables(_ENVIRONMENT.parse(source))
    return _ENVIRONMENT.load(source), [(name, "self" if name == _SELF else name) for name in free]
