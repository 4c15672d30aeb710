"""Looks for an order of a template's parts that shares more. No order of the rows could do that."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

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


def advise(meter: Meter, requests: Sequence[Pending], sample_size: int) -> Iterator[Advice]:
    """At most one piece for the system prompt and one for the prompt, each judged by itself."""
    prompter = meter.prompter
    for name in ("system", "template"):
        if not (template := getattr(prompter, name)):
            continue
        layout = Layout.of(template)
        if not (orders := _other_orders(layout.parts, requests)):
            continue
        current, failures = _computed(meter, prompter, requests, sample_size)
        best, needed = None, _WORTH_SAYING
        for order in orders:
            other: Template = dataclasses.replace(template, source=layout.source(order))
            if set(other.columns()) != set(template.columns()):  # A variable is used before it is set.
                continue
            tried = dataclasses.replace(prompter, **{name: other})  # type: ignore[arg-type]
            computed, failed = _computed(meter, tried, requests, sample_size)
            if computed and (failures or not failed) and current / computed >= needed:
                best = Advice(template.option, _change(layout.parts, order), other.source, current / computed)
                needed = best.factor * _WORTH_MOVING
        if best:
            yield best


def _computed(meter: Meter, prompter: Prompter, requests: Sequence[Pending], size: int) -> tuple[float, bool]:
    """The prompt tokens to compute in sorted order, and whether any prompt failed."""
    # Sorting by the fields in turn walks the prefix tree, and needs no prompt rendered.
    columns = list(prompter.columns())
    order = sorted(requests, key=lambda request: [str(request.values.get(name)) for name in columns])
    own = Meter(prompter, meter.encoder, meter.capacity)
    return own.cost(order, short_runs(len(order), size)).computed, bool(own.failures())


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
