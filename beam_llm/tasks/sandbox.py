"""Jinja's sandbox, with limits on time and size, and with no way to print bytes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import GeneratorType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from beam_llm.tasks.limits import MAX_PROMPT_CHARS, Budget, LimitError, call_size, operator_size

# The filters and methods that turn any value into text.
_MAKE_TEXT = frozenset(
    """
    capitalize center e escape forceescape format format_map indent join lower pprint replace safe string
    striptags title tojson trim truncate upper urlize wordwrap xmlattr
    """.split()  # noqa: SIM905
)
# Unset outside `Sandbox.render`, which keeps Jinja from evaluating filters as it compiles.
_budget: ContextVar[Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    """Use its own `load` and `render`: they apply the limits."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, finalize: Callable[[Any], Any], filters: Mapping[str, Any], **options: Any) -> None:
        def printed(value: Any) -> Any:
            return value if type(value) is str else _budget.get().charge(finalize(check_printable(value)))

        super().__init__(finalize=printed, **options)
        self.filters = {name: self._limited(name, each) for name, each in {**self.filters, **filters}.items()}
        # No template can spell these names. `_AddChecks` inserts them.
        self.filters["<printable>"] = check_printable
        self.filters["<charge>"] = lambda value: _budget.get().charge(value)
        self.filters["<timed>"] = lambda items: _timed(items, _budget.get())

    def load(self, source: str) -> jinja2.Template:
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        token = _budget.set(Budget())
        try:
            return template.render(variables)
        finally:
            _budget.reset(token)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block."""
        pieces = list(pieces)
        if sum(map(len, pieces)) > MAX_PROMPT_CHARS:
            raise LimitError(
                f"it gives more than {MAX_PROMPT_CHARS:,} characters. Cut long values, as in "
                "{{ name[:10000] }}."
            )
        return _budget.get().charge("".join(pieces))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str):
            budget.check_printable(right)
        budget.check_room(operator_size(operator, left, right))
        return budget.charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        # The sandbox wraps a string's `format`.
        method = getattr(function, "__wrapped__", function)
        if isinstance(text := getattr(method, "__self__", None), str):
            args = tuple(list(each) if isinstance(each, GeneratorType) else each for each in args)
            # Jinja adds keywords of its own, which hold a loop's or a block's variables.
            given = [*args, *(value for name, value in kwargs.items() if not name.startswith("_"))]
            if method.__name__ in _MAKE_TEXT:
                budget.check_printable(given)
            budget.check_room(call_size(method.__name__, text, given))
        budget.check_time()
        return budget.charge(super().call(context, function, *args, **kwargs))

    def _limited(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        # Jinja passes some filters a context or the environment before their value.
        start = int(hasattr(function, "jinja_pass_arg"))

        @functools.wraps(function)
        def limited(*args: Any, **kwargs: Any) -> Any:
            budget = _budget.get()
            subject, *others = args[start:]
            if name == "join":
                attribute = others.pop() if len(others) > 1 else kwargs.pop("attribute", None)
                subject = list(map(make_attrgetter(self, attribute), subject))
            given = [*others, *kwargs.values()]
            if name in _MAKE_TEXT:
                budget.check_printable(given if isinstance(subject, str) else [subject, given])
            budget.check_room(call_size(name, subject, given))
            result = function(*args[:start], subject, *others, **kwargs)
            if isinstance(result, GeneratorType):
                return _timed(result, budget)
            return result if result is subject else budget.charge(result)

        return limited


class _AddChecks(NodeTransformer):
    """Routes loops, slices and `~` through filters, since the sandbox has no hook for them."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "<timed>")
        return node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "<charge>") if isinstance(node.arg, nodes.Slice) else node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_filtered(operand, "<printable>") for operand in node.nodes]
        return _filtered(node, "<charge>")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def check_printable(value: Any) -> Any:
    _budget.get().check_printable(value)
    return value


def _timed(items: Iterable[Any], budget: Budget) -> Iterator[Any]:
    for item in items:
        budget.check_time()
        yield item
