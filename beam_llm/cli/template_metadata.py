"""A Flex template's metadata, made from the spec's options as the flags are."""

import typing
from typing import Any, Literal

from pydantic.fields import FieldInfo

from beam_llm.cli.flags import default_text, option_groups
from beam_llm.dataflow.guard import CODE_OPTIONS, GUARDED
from beam_llm.job.dataflow_run import FOLDER_OPTION
from beam_llm.job.spec import LAUNCH_OPTIONS, STREAM_ONLY, JobSpec

_BATCH_ONLY = (
    *("input_query", "input_format", "sheet", "csv_delimiter", "encoding", "limit", "sample"),
    *("table_operation", "run_id", "max_error_rate", "report", "flex_start", "escape_formulas"),
    "retry_errors",
)
_DESCRIPTIONS = {
    "batch": "Answers every row of a table with an open LLM, and commits the result all at once.",
    "streaming": "Answers JSON messages from Pub/Sub with an open LLM, into BigQuery, Delta or Pub/Sub.",
}


def template_metadata(kind: str) -> dict[str, Any]:
    streaming = kind == "streaming"
    left_out = (*LAUNCH_OPTIONS, "keep_engine_secs", *(_BATCH_ONLY if streaming else STREAM_ONLY))
    parameters = [
        _parameter(name, field, title, field.is_required() or (streaming and name == "input_source"))
        for title, fields in option_groups(JobSpec)
        for name, field in fields.items()
        if name not in left_out
    ]
    folder = {
        "name": FOLDER_OPTION,
        "label": "Run folder",
        "helpText": "Where the launcher leaves the job's configuration and report. Set by `beam-llm run`.",
        "isOptional": True,
        "hiddenUi": True,
    }
    return {
        "name": f"beam-llm {kind} inference",
        "description": _DESCRIPTIONS[kind],
        **({"streaming": True, "supportsExactlyOnce": True} if streaming else {}),
        "parameters": [*sorted(parameters, key=lambda each: each["isOptional"]), folder],
    }


def _parameter(name: str, field: FieldInfo, group: str, required: bool) -> dict[str, Any]:
    # A default is only described. Sent as a value, it would count as given, and might be refused.
    text = [str(field.description)]
    if default := default_text(field):
        text.append(f"Default: {default}.")
    if name in GUARDED or name in CODE_OPTIONS:
        text.append("Only if the template's builder allowed it.")
    return {
        "name": name,
        "label": name,
        "helpText": " ".join(text),
        "groupName": group,
        "isOptional": not required,
        **_widget(name, field.annotation),
    }


def _widget(name: str, annotation: Any) -> dict[str, Any]:
    """Booleans are choices too, since a check box cannot be left unset."""
    is_union = type(None) in typing.get_args(annotation)
    kinds = (
        [kind for kind in typing.get_args(annotation) if kind is not type(None)] if is_union else [annotation]
    )
    if kinds == [bool] or all(typing.get_origin(kind) is Literal for kind in kinds):
        values = ("true", "false") if kinds == [bool] else typing.get_args(kinds[0])
        return {"paramType": "ENUM", "enumOptions": [{"value": value} for value in values]}
    return {"paramType": "GCS_READ_FILE" if name.endswith("_file") else "TEXT"}
