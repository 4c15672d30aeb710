"""Beam's own options, which pass through a job to its runner."""

import argparse
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

from beam_llm.core.beam_internals import options_parser
from beam_llm.core.errors import ConfigurationError, did_you_mean


def _refuse(message: str) -> NoReturn:
    raise ConfigurationError(message)


@functools.cache
def _parser() -> argparse.ArgumentParser:
    return options_parser(on_error=_refuse)


def beam_option_names() -> set[str]:
    return {flag.lstrip("-") for action in _parser()._actions for flag in action.option_strings}


def read_beam_options(given: Any, others: Sequence[str] = ()) -> dict[str, Any]:
    """The options set in `PipelineOptions`, a mapping or flags. A misspelt name may be one of `others`."""
    if given is None:
        return {}
    if isinstance(given, PipelineOptions):
        return dict(given.get_all_options(drop_default=True, retain_unknown_options=True))
    if isinstance(given, Mapping):
        known = {action.dest for action in _parser()._actions}
        for name in given.keys() - known:
            raise ConfigurationError(
                f'pipeline_options: Beam has no option "{name}".{did_you_mean(name, known)}'
            )
        return dict(given)
    if isinstance(given, str):
        raise ConfigurationError("pipeline_options must be PipelineOptions, a mapping or a list of flags.")
    parsed, unknown = _parser().parse_known_args([bare for word in given for bare in _as_switch(word)])
    for word in unknown:
        name = word.lstrip("-").partition("=")[0]
        hint = did_you_mean(name, [*others, *beam_option_names()])
        raise ConfigurationError(f'unknown option "{name}".{hint}')
    return {name: value for name, value in vars(parsed).items() if value != _parser().get_default(name)}


def _as_switch(word: str) -> list[str]:
    """A template's launcher gives every flag a value, and Beam's switches take none."""
    flag, _, value = word.partition("=")
    action = _parser()._option_string_actions.get(flag)
    if action is None or action.nargs != 0 or value.lower() not in ("true", "false"):
        return [word]
    wanted = action.const == (value.lower() == "true")
    spellings = (a for a in _parser()._actions if a.dest == action.dest and a.const is wanted)
    return [each.option_strings[0] for each in spellings][:1]


def configure_file_systems(given: Mapping[str, Any]) -> None:
    """Making a pipeline does this too, but the launch checks come first and need the same credentials."""
    FileSystems.set_options(PipelineOptions([], **given))


def local_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """`DirectRunner` itself would first try to download Prism, so local jobs name the runner behind it."""
    if given.get("direct_running_mode") == "multi_threading":
        raise ConfigurationError(
            "direct_running_mode=multi_threading can lose rows. Leave it out: the default overlaps work too."
        )
    processes = {"direct_num_workers": 2} if given.get("direct_running_mode") == "multi_processing" else {}
    return {**processes, **given, "runner": "FnApiRunner"}
