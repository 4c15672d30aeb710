"""The `try` command and `preview`, which print a few rows' prompts and answers as they arrive."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from beam_llm.cli.engine import say_what_stays
from beam_llm.cli.flags import options_of
from beam_llm.cli.terminal import showing_status, showing_warnings
from beam_llm.core.request import Prompt
from beam_llm.core.response import TOKEN_COUNTS
from beam_llm.job.execute import fewer_collections
from beam_llm.job.spec import EstimateOptions, JobSpec
from beam_llm.planning.result import labelled, quoted

if TYPE_CHECKING:
    from beam_llm.job.preview import Exchange, Preview, TriedRow

_ROLES = {"system": "System", "user": "Prompt"}
_NUMBERS_SHOWN = 8
_CUT_OFF = ", cut off at max_new_tokens"


def preview(
    input_source: Any = None,
    model_name: str | None = None,
    output_table: Any = None,
    *,
    pipeline_options: Any = None,
    **options: Any,
) -> "Preview":
    """Answers a few rows from across the input on this machine, and prints each as it arrives.

    It takes the arguments of `run_inference`, needs no `output_table`, and writes nothing. It leaves
    its engine running, so that the next call or job starts at once.

    Args:
        **options: See docs/options.md. Here `sample` is 5 and `keep_engine_secs` 600 if not given.
            `estimate=True` adds the whole job's tokens and hours, and `hourly_cost` its price.

    Raises:
        ConfigurationError: Something is wrong with an option, the input or the model.
        EngineError: The engine failed.
    """
    named = {"input_source": input_source, "model_name": model_name, "output_table": output_table}
    try:
        with showing_warnings(), showing_status(), fewer_collections():
            from beam_llm.job.preview import try_job  # The other commands start without it.

            result = try_job({**named, **options}, pipeline_options, _print_row)
        total, failed = len(result.rows), result.error_rows
        print(labelled([("Tried", f"{total:,}: {total - failed:,} answered, {failed:,} failed")]), flush=True)
        if result.estimate:
            print(result.estimate, flush=True)
    finally:
        say_what_stays()
    return result


def try_command(parsed: argparse.Namespace) -> int:
    """Answer a few rows from across the input and show them. The engine stays warm for the next try."""
    options = options_of(parsed, JobSpec) | options_of(parsed, EstimateOptions)
    result = preview(**options, pipeline_options=parsed.beam_flags)
    return int(result.error_rows == len(result.rows))


def _print_row(row: "TriedRow") -> None:
    for exchange in row.exchanges:
        name = f", {next(iter(exchange.columns))}" if len(row.exchanges) > 1 else ""
        heading = ("Row", f"{row.number} of {row.total}{name}")
        print(labelled([heading, *_sections(exchange)]), end="\n\n", flush=True)


def _sections(exchange: "Exchange") -> Iterator[tuple[str, str]]:
    for name, cell in exchange.inputs.items():
        yield "Input", quoted(f"{name}: {_as_text(cell)}")
    yield from _prompt_sections(exchange.prompt or [])
    answer = next(iter(exchange.columns))
    own = {name.removeprefix(answer).lstrip("_"): value for name, value in exchange.columns.items()}
    value, error, raw = own.pop(""), own.pop("error"), own.pop("raw", None)
    ending = _CUT_OFF if own.pop("finish_reason", None) == "length" else ""
    prompt, cached, generated = (own.pop(name, None) for name in TOKEN_COUNTS)
    if thinking := own.pop("reasoning", None):
        yield "Thinking", quoted(thinking)
    if error and raw:
        yield "Reply", quoted(raw)
    yield ("Error", quoted(error)) if error else ("Answer", quoted(_as_text(value), whole=True))
    for name, other in own.items():
        if other and name != "row_id":
            yield "", quoted(f"{name}: {_as_text(other)}")
    if prompt:
        cache = f" ({cached:,} from cache)" if cached else ""
        yield (
            "Tokens",
            f"{prompt:,} prompt{cache}" + (f", {generated:,} generated{ending}" if generated else ""),
        )


def _prompt_sections(prompt: Prompt) -> Iterator[tuple[str, str]]:
    messages: Sequence[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for message in messages:
        role, content = str(message.get("role")), message.get("content")
        text = "\n".join(map(_part_text, content if isinstance(content, list) else [content]))
        yield (_ROLES[role], quoted(text)) if role in _ROLES else ("Message", quoted(f"{role}: {text}"))


def _part_text(part: Any) -> str:
    return _as_text(part.get("text", f"[{part.get('type')}]") if isinstance(part, Mapping) else part)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and len(value) > _NUMBERS_SHOWN and {*map(type, value)} == {float}:
        start = ", ".join(f"{number:.4g}" for number in value[:_NUMBERS_SHOWN])
        return f"[{start}, ...] ({len(value):,} numbers)"
    return json.dumps(value, ensure_ascii=False, default=_other_text)


def _other_text(value: Any) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)
