"""What a plan found, as plain data and in words."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

_LABEL_WIDTH = 10
_EXAMPLE_CHARS = 1200
_PREFIX_CHARS = 60


@dataclass(frozen=True)
class Spread:
    """Tokens in one prompt."""

    shortest: int
    median: int
    p95: int
    longest: int


@dataclass(frozen=True)
class SharedPrefix:
    """A start that several requests have in common."""

    requests: int
    tokens: int
    """From the start of the prompt, and so with those of its parent."""
    text: str
    """What follows its parent."""
    children: tuple["SharedPrefix", ...]
    """The largest of the longer prefixes that go on from this one."""


@dataclass(frozen=True)
class Advice:
    """Another order for a template's parts. It can change answers, so nothing applies it."""

    option: str
    change: str
    template: str
    factor: float
    """How many times fewer prompt tokens it leaves to compute."""

    def __str__(self) -> str:
        return f"{self.change}: {self.factor:.1f} times fewer prompt tokens to compute"


@dataclass(frozen=True)
class Cache:
    """The prefix cache of one engine."""

    block_size: int
    blocks: int
    basis: str
    """Where the size comes from, or what was assumed."""


@dataclass(frozen=True)
class Plan:
    """What a job would send and compute. Tokens are those of the requests that are left to send.

    Attributes:
        example: The first prompt, as the model would see it.
        rows: `requests`, `duplicate_rows`, `reused_rows` and `invalid_rows` together. Those count
            a row once for each of `prompts`.
        invalid_rows: Rows that fail before they are sent.
        too_long_rows: Rows whose prompt alone fills `max_model_len`.
        cramped_rows: Rows whose prompt fits, but with less room than their answer may take.
        fitting_model_len: The least `max_model_len` that has room for every prompt and its answer.
        prompt_tokens: What an engine with no prefix cache would compute.
        input_order_tokens: Prompt tokens computed if requests went in the input's order.
        planned_tokens: Prompt tokens that this job is predicted to compute.
        floor_tokens: The fewest that any order could compute.
        sampled: Whether any figure is an estimate from part of the input. `notes` says which.
        prompts: The names in the option `prompts`.
        field_order: The order of `field_columns`, by output column.
    """

    example: str | None
    rows: int
    requests: int
    duplicate_rows: int
    reused_rows: int
    invalid_rows: int
    spread: Spread | None
    max_model_len: int | None
    too_long_rows: int
    cramped_rows: int
    fitting_model_len: int
    prefixes: tuple[SharedPrefix, ...]
    cache: Cache
    prompt_tokens: int
    input_order_tokens: int
    planned_tokens: int
    floor_tokens: int
    advice: tuple[Advice, ...]
    sampled: bool
    notes: tuple[str, ...]
    prompts: tuple[str, ...] = ()
    field_order: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return labelled(_sections(self))


def labelled(sections: Iterable[tuple[str, str]]) -> str:
    """Each text, indented beside its label."""
    indent = " " * _LABEL_WIDTH
    return "\n".join(
        label.ljust(_LABEL_WIDTH) + textwrap.indent(text, indent)[_LABEL_WIDTH:] for label, text in sections
    )


def _sections(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.example is not None:
        yield "Example", quoted(plan.example)
    for order in dict.fromkeys(plan.field_order.values()):
        yield "Fields", _printable(", ".join(order))
    times = f" x {len(plan.prompts)} prompts" if len(plan.prompts) > 1 else ""
    yield (
        "Rows",
        f"{plan.rows:,}{times}: {plan.requests:,} to send, {plan.duplicate_rows:,} duplicates, "
        f"{plan.reused_rows:,} already checkpointed, {plan.invalid_rows:,} invalid",
    )
    if spread := plan.spread:
        yield (
            "Prompts",
            f"{plan.prompt_tokens:,} tokens: shortest {spread.shortest:,}, median {spread.median:,}, "
            f"95th percentile {spread.p95:,}, longest {spread.longest:,}",
        )
        yield "Length", "\n".join(_length(plan))
        yield "Prefixes", "\n".join(_tree(plan.prefixes)) or "no two requests share a whole block"
        yield "Cache", f"{plan.cache.blocks:,} blocks of {plan.cache.block_size} tokens ({plan.cache.basis})"
        yield "Compute", "\n".join(_compute(plan))
    for advice in plan.advice:
        caution = f"Order can change answers, so try this {advice.option} on a few rows first:"
        yield "Advice", f"{advice}\n{caution}\n{quoted(advice.template)}"
    for note in plan.notes:
        yield "Note", _printable(note)


def _length(plan: Plan) -> Iterator[str]:
    limit, fitting = plan.max_model_len, plan.fitting_model_len
    if limit is None:
        yield f"max_model_len is not known; every prompt and its answer would fit in {fitting:,}"
    elif fitting <= limit:
        yield f"every prompt and its answer fit in {fitting:,} tokens; max_model_len is {limit:,}"
    else:
        if plan.too_long_rows:
            yield f"{plan.too_long_rows:,} rows exceed max_model_len ({limit:,}) and would be refused"
        if plan.cramped_rows:
            yield f"{plan.cramped_rows:,} rows leave less than max_new_tokens of max_model_len ({limit:,})"
        yield f"max_model_len={fitting} would fit every prompt and its answer"


def _compute(plan: Plan) -> Iterator[str]:
    width = len(f"{max(plan.input_order_tokens, plan.planned_tokens):,}")
    for tokens, order in ((plan.input_order_tokens, "input"), (plan.planned_tokens, "this job's")):
        ratio = f" ({tokens / plan.floor_tokens:.2f} x the floor)" if plan.floor_tokens else ""
        yield f"{tokens:>{width},} prompt tokens in {order} order{ratio}"
    yield f"{plan.floor_tokens:>{width},} at the floor"


def _tree(prefixes: Sequence[SharedPrefix], indent: str = "") -> Iterator[str]:
    for prefix in prefixes:
        text = prefix.text if len(prefix.text) <= _PREFIX_CHARS else f"{prefix.text[:_PREFIX_CHARS]}..."
        yield f"{indent}{prefix.requests:,} requests share {prefix.tokens:,} tokens: {text!r}"
        yield from _tree(prefix.children, f"{indent}  ")


def quoted(text: str, *, whole: bool = False) -> str:
    """Text from a row, behind a bar. Unless it is wanted `whole`, a long one loses its middle."""
    if len(text) > _EXAMPLE_CHARS and not whole:
        half = _EXAMPLE_CHARS // 2
        text = f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
    return "\n".join(f"| {_printable(line)}".rstrip() for line in text.rstrip("\n").split("\n"))


def _printable(line: str) -> str:
    """A row's text must not drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
