"""Looks for an order of a template's parts that shares more. No order of the rows could do that."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from beam_llm.core.errors import ConfigurationError
from beam_llm.planning.layout import Layout, Part
from beam_llm.planning.result import Advice
from beam_llm.planning.sample import Meter, short_runs
from beam_llm.planning.survey import Pending
from beam_llm.tasks.prompts import Prompter
from beam_llm.tasks.templates import Template

_WORTH_SAYING = 1.1
# An order that moves more must beat one that moves less by this much.
_WORTH_MOVING = 1.02
_ALL_ORDERS_UP_TO = 3
# Shorter fixed text, such as "Answer:", saves little and belongs where it is.
_FIXED_CHARS = 80
_EXPRESSION = re.compile(r"\{\{.*?\}\}")


def advise(
    meter: Meter, requests: Sequence[Pending], sample_size: int, whose: Callable[[int], str]
) -> Iterator[Advice]:
    """For several prompts together, or else for each template by itself. `whose` names a task's prompt."""
    prompters = meter.prompters
    current = functools.cache(lambda: _computed(meter, prompters, requests, sample_size))

    def factor(name: str, sources: Mapping[int, str]) -> float:
        """How many times less there is to compute with these sources for the tasks' template `name`."""
        tried = list(prompters)
        for task, source in sources.items():
            template = getattr(tried[task], name)
            other = dataclasses.replace(template, source=source)
            if set(other.columns()) != set(template.columns()):  # A variable is used before it is set.
                return 0
            tried[task] = dataclasses.replace(tried[task], **{name: other})
        (before, failures), (computed, failed) = current(), _computed(meter, tried, requests, sample_size)
        return before / computed if computed and (failures or not failed) else 0

    columns, sources = _shared_columns_first({i: p.template for i, p in enumerate(prompters) if p.template})
    if sources and (gain := factor("template", sources)) >= _WORTH_SAYING:
        change = f"put {', '.join(f'`{name}`' for name in columns)} before the question in every prompt"
        for task, source in sources.items():
            yield Advice(f"prompt_template{whose(task)}", change, source, gain)
        return
    for (task, prompter), name in itertools.product(enumerate(prompters), ("system", "template")):
        if not (template := getattr(prompter, name)):
            continue
        layout, best, needed = Layout.of(template), None, _WORTH_SAYING
        for order in _other_orders(layout.parts, requests):
            if (gain := factor(name, {task: (source := layout.source(order))})) >= needed:
                best = Advice(template.option + whose(task), _change(layout.parts, order), source, gain)
                needed = gain * _WORTH_MOVING
        if best:
            yield best


def _computed(
    meter: Meter, prompters: Sequence[Prompter], requests: Sequence[Pending], size: int
) -> tuple[float, bool]:
    """The prompt tokens to compute in sorted order, and whether any prompt failed."""
    # Sorting by the fields in turn walks the prefix tree, and needs no prompt rendered.
    columns = list(dict.fromkeys(name for prompter in prompters for name in prompter.columns()))
    order = sorted(
        requests, key=lambda each: (each.adapter, [str(each.values.get(name)) for name in columns])
    )
    own = Meter(prompters, meter.encoders, meter.capacity)
    return own.cost(order, short_runs(len(order), size)).computed, bool(own.failures())


def _shared_columns_first(templates: Mapping[int, Template]) -> tuple[list[str], dict[int, str]]:
    """The columns that all templates show, and a new source for each template that starts with them."""
    if len(templates) < 2:
        return [], {}
    first, *others = templates.values()
    shared = [name for name in first.columns() if all(name in other.columns() for other in others)]
    parts = {task: Layout.of(template).parts for task, template in templates.items()}
    in_all = [part for part in next(iter(parts.values())) if all(part in own for own in parts.values())]
    # What all have after their last shared column, such as "Answer:", stays at the end.
    while in_all and not in_all[-1].columns:
        in_all.pop()
    lead, rests = [part.source for part in in_all], {}
    for task, own in parts.items():
        rests[task] = rest = [part.source for part in own if part not in in_all]
        for index, source in enumerate(rest):  # A column may be in one part with the question.
            for expression in _EXPRESSION.findall(source):
                if _shows_only(dataclasses.replace(templates[task], source=expression), shared):
                    lead += [] if any(expression in each for each in lead) else [expression]
                    rest[index] = rest[index].replace(expression, "").strip()
    sources = {task: "\n\n".join(filter(None, [*lead, *rest])) for task, rest in rests.items()}
    return shared, {task: new for task, new in sources.items() if shared and new != templates[task].source}


def _shows_only(template: Template, columns: Sequence[str]) -> bool:
    try:
        return bool(own := template.columns()) and set(own) <= set(columns)
    except ConfigurationError:  # Braces inside a text literal.
        return False


def _other_orders(parts: Sequence[Part], requests: Sequence[Pending]) -> list[tuple[Part, ...]]:
    """Those that move least come first."""
    fields = [part for part in parts if part.columns]
    if len(fields) <= _ALL_ORDERS_UP_TO:
        field_orders: list[Sequence[Part]] = list(itertools.permutations(fields))
    else:
        variety = {part: _variety(part, requests) for part in fields}
        field_orders = [
            fields,
            sorted(fields, key=lambda part: variety[part][0]),
            sorted(fields, key=lambda part: -variety[part][1]),
        ]
    orders = []
    for field_order in field_orders:
        moved = iter(field_order)
        orders.append(tuple(next(moved) if part.columns else part for part in parts))
    orders += [_with_fixed_text_first(order) for order in orders]
    return [order for order in dict.fromkeys(orders) if order != tuple(parts)]


def _variety(part: Part, requests: Sequence[Pending]) -> tuple[int, int]:
    """How many values the part takes, and how many characters repeat an earlier value."""
    seen, repeated = set(), 0
    for request in requests:
        value = tuple(str(request.values.get(name)) for name in part.columns)
        repeated += sum(map(len, value)) if value in seen else 0
        seen.add(value)
    return len(seen), repeated


def _with_fixed_text_first(parts: Sequence[Part]) -> tuple[Part, ...]:
    lead = list(itertools.takewhile(lambda part: not part.columns, parts))
    rest = sorted(parts[len(lead) :], key=lambda part: bool(part.columns) or len(part.source) < _FIXED_CHARS)
    return (*lead, *rest)


def _change(before: Sequence[Part], after: Sequence[Part]) -> str:
    """Such as "put `context` before `question`"."""
    old, new = (list(dict.fromkeys(name for p in parts for name in p.columns)) for parts in (before, after))
    moves = []
    if _lead(after) > _lead(before):
        moves.append(f"the fixed text before `{new[0]}`")
    if old != new:
        start = next(index for index, name in enumerate(new) if name != old[index])
        ahead = new[start : new.index(old[start])]
        moves.append(f"{', '.join(f'`{name}`' for name in ahead)} before `{old[start]}`")
    return f"put {', and '.join(moves)}" if moves else "reorder the template"


def _lead(parts: Sequence[Part]) -> int:
    return next(index for index, part in enumerate(parts) if part.columns)
