"""Every option below the job, declared once. Keywords, flags and the reference table come from here."""

import json
import re
from collections.abc import Callable, Mapping
from os import PathLike, fspath
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from beam_llm.core.errors import ConfigurationError, did_you_mean


def _from_json(value: Any) -> Any:
    """Flags are text, so an option that holds a mapping or a list takes JSON too."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"expected JSON ({error})") from None


def _from_texts(value: Any) -> Any:
    """One text, or a JSON list of them."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value)
    except json.JSONDecodeError:
        return [value]
    return parsed if isinstance(parsed, list) and parsed else [value]


def _from_names(value: Any) -> Any:
    """Names between commas, or a JSON list of them."""
    if not isinstance(value, str):
        return value
    return _from_json(value) if value.startswith("[") else [name.strip() for name in value.split(",")]


def _check_secret_name(name: str) -> str:
    if not re.fullmatch(r"projects/[\w.:-]+/secrets/[\w-]+(/versions/[\w-]+)?", name, re.ASCII):
        raise ValueError("expected the secret's name, projects/PROJECT/secrets/NAME, and never the token")
    return name


Json = BeforeValidator(_from_json)
Texts = Annotated[tuple[str, ...], BeforeValidator(_from_texts)]
Names = Annotated[tuple[str, ...], BeforeValidator(_from_names)]
Location = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: fspath(v) if isinstance(v, PathLike) else v)
]
SecretName = Annotated[str, AfterValidator(_check_secret_name)]
GroupT = TypeVar("GroupT", bound="Options")


def option(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


class Options(BaseModel):
    """A group of options. Larger specs inherit from several groups, and so stay flat."""

    title: ClassVar[str]
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        protected_namespaces=(),
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def parse(cls, /, **values: Any) -> Self:
        """Validates `values`, in which None means "not given", or raises `ConfigurationError`."""
        for name in values:
            if name not in cls.model_fields:
                raise ConfigurationError(f'unknown option "{name}".{did_you_mean(name, cls.model_fields)}')
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise ConfigurationError(_explain(error)) from None

    def group(self, group: type[GroupT]) -> GroupT:
        """Only the options of `group`, so that a lower layer is not handed the whole spec."""
        return group.parse(**{name: getattr(self, name) for name in self.given(*group.model_fields)})

    def given(self, *names: str) -> list[str]:
        """Those of `names` that the user set."""
        return [name for name in names if name in self.model_fields_set]

    def refuse(self, *names: str, because: str) -> None:
        """Raises if the user set any of `names`, since it would do nothing."""
        if given := self.given(*names):
            raise ConfigurationError(f"{' and '.join(given)} would do nothing {because}. Leave it out.")

    def at_most_one(self, *names: str) -> None:
        if len(given := self.given(*names)) > 1:
            raise ConfigurationError(f"{' and '.join(given)} exclude each other. Give one of them.")


def _explain(error: ValidationError) -> str:
    """One line for each wrong option. Values are left out, since one may be a secret."""
    problems: dict[str, str] = {}
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        text = "is required" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")
        problems.setdefault(name, f"{name}: {text}" if name else text)
    return "\n".join(problems.values())


class InputOptions(Options):
    title = "Input"

    input_query: str | None = option(None, "A BigQuery query to read in place of a table.")
    input_format: (
        Literal["jsonl", "json", "csv", "tsv", "txt", "parquet", "excel", "documents", "openai_batch"] | None
    ) = option(None, "The files' format, if their names do not tell it. `documents` reads a file as one row.")
    sheet: str | None = option(None, "The Excel sheet to read, by name, if the workbook has several.")
    input_schema: Any = option(None, "The columns of schemaless files: DDL text or an Arrow schema.")
    csv_delimiter: str | None = option(None, "The character between cells. Detected if not given.")
    encoding: str | None = option(None, "The text files' encoding. Detected if not given.")
    limit: PositiveInt | None = option(None, "Read only this many rows, the same ones on every run.")
    sample: PositiveInt | None = option(
        None, "Take this many random rows, the same ones on every run. `try` takes 5 if not given."
    )

    @property
    def max_rows(self) -> int | None:
        """Set for a trial, which takes only some of the input."""
        return min(filter(None, (self.limit, self.sample)), default=None)


class PromptOptions(Options):
    title = "Prompt"

    prompt_column: str = option("prompt", "The column that holds the prompt.")
    messages_column: str | None = option(None, "A column of whole conversations, as lists or JSON text.")
    params_column: str | None = option(None, "A column of sampling parameters for each row.")
    prompt_template: str | None = option(None, "A Jinja2 template of the prompt, such as `{{ column }}`.")
    prompt_template_file: Location | None = option(None, "A file that holds `prompt_template`.")
    system_prompt: str | None = option(None, "A system message to put before every prompt.")
    system_prompt_file: Location | None = option(None, "A file that holds `system_prompt`.")
    chat_template: str | None = option(None, "A chat template to use in place of the model's own.")
    chat_template_file: Location | None = option(None, "A file that holds `chat_template`.")
    chat_template_kwargs: Annotated[dict[str, Any], Json] | None = option(
        None, 'Variables for the chat template, such as `{"enable_thinking": false}`.'
    )
    api: Literal["chat", "completions"] = option("chat", "`completions` applies no chat template.")
    auto_build_prompt: bool = option(True, "Use the template and schema stored with a registry model.")
    truncate_column: str | None = option(
        None, "The column to cut where a prompt and its answer would not fit.", min_length=1
    )
    image_columns: Names | None = option(
        None, "Columns of images to show the model: bytes, paths or URLs, one or a list.", min_length=1
    )
    image_root: Location | None = option(None, "The folder that images' paths must lie under.")
    image_hosts: Names | None = option(
        None, "The hosts that images' URLs may name, as `host` or `host:port`."
    )

    @field_validator("image_hosts")
    @classmethod
    def _check_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"([\w.-]+|\[[\w:]+\])(:\d+)?", host, re.ASCII) for host in hosts):
            raise ValueError("expected whole names such as images.example.com, with no scheme, path or *")
        return tuple(host.lower() for host in hosts)

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        self.at_most_one("prompt_column", "messages_column", "prompt_template", "prompt_template_file")
        self.at_most_one("system_prompt", "system_prompt_file")
        self.at_most_one("chat_template", "chat_template_file")
        if self.api == "completions":
            self.refuse(
                *("messages_column", "system_prompt", "system_prompt_file"),
                *("chat_template", "chat_template_file", "chat_template_kwargs", "image_columns"),
                because='with api="completions", which has no messages',
            )
        return self


class SamplingOptions(Options):
    title = "Sampling"

    max_new_tokens: PositiveInt = option(512, "The most tokens to generate for a row.")
    temperature: float = option(0.0, "0 always takes the likeliest token.", ge=0)
    top_p: float | None = option(None, "Sample from the likeliest tokens up to this mass.", gt=0, le=1)
    top_k: int | None = option(None, "Sample from this many of the likeliest tokens.", ge=-1)
    min_p: float | None = option(None, "Skip tokens under this share of the likeliest.", ge=0, le=1)
    presence_penalty: float | None = option(None, "Penalises tokens already generated.", ge=-2, le=2)
    repetition_penalty: PositiveFloat | None = option(None, "Above 1, penalises tokens already seen.")
    seed: int | None = option(None, "The seed for sampling.")
    stop: Texts | None = option(None, "A text, or a list of texts, that ends an answer.")
    n: PositiveInt | None = option(None, "Answers to sample for each row. A formatter sees them all.")
    logprobs: NonNegativeInt | None = option(None, "Keep log-probabilities, with this many alternatives.")
    tools: Annotated[list[dict[str, Any]], Json] | None = option(None, "Tools that the model may call.")
    extra_body: Annotated[dict[str, Any], Json] | None = option(None, "Request fields to send unchecked.")


class ModelOptions(Options):
    title = "Model"

    model_name: Location = option(..., "A Hugging Face id, a local or `gs://` folder, or `models:/name`.")
    model_version: PositiveInt | Literal["latest"] | None = option(None, "A registry model's version.")
    model_alias: str | None = option(None, "A registry model's alias; `production` if none is given.")
    revision: str | None = option(None, "A Hugging Face branch, tag or commit.")
    hf_token_secret: SecretName | None = option(
        None, "A Hugging Face token in Secret Manager, as `projects/P/secrets/S[/versions/V]`."
    )
    model_cache_dir: Location | None = option(None, "The folder on each machine for downloaded models.")
    download_workers: PositiveInt = option(8, "Parallel transfers of a model's files.")
    download_timeout_secs: PositiveFloat = option(3600.0, "The longest that a model's download may take.")
    endpoint: Names | None = option(
        None, "Base URLs of running servers, such as `http://host:8000/v1`, in place of a managed one."
    )

    @field_validator("endpoint")
    @classmethod
    def _check_urls(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        parts = [urlsplit(url) for url in urls]
        if not parts or any(
            part.scheme not in ("http", "https") or not part.hostname or part.port == 0 for part in parts
        ):
            raise ValueError("expected base URLs such as http://host:8000/v1")
        if any(part.username or part.password or part.query for part in parts):
            raise ValueError(
                "a URL must hold no credentials or query. Put the key in BEAM_LLM_API_KEY or api_key_secret"
            )
        return tuple(url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1") for url in urls)


class ServerOptions(Options):
    """What shapes a managed server."""

    title = "Engine"

    max_model_len: PositiveInt | None = option(None, "The most tokens in a prompt and its answer together.")
    dtype: str | None = option(None, "The weights' type, such as `bfloat16`.")
    quantization: str | None = option(None, "A vLLM method, or `auto` for fp8 on GPUs that have it.")
    kv_cache_dtype: str | None = option(None, "The cache's type, such as `fp8`.")
    gpu_memory_utilization: float = option(0.85, "The share of each GPU that vLLM takes.", gt=0, le=1)
    max_num_seqs: PositiveInt | None = option(None, "The most requests that vLLM runs in one step.")
    max_num_batched_tokens: PositiveInt | None = option(None, "The most tokens in one step.")
    tensor_parallel_size: PositiveInt = option(1, "GPUs for each replica of the engine.")
    reasoning_parser: str | None = option(None, "vLLM's parser of thinking, or `none`. Chosen by family.")
    trust_remote_code: bool = option(False, "Let the model's own Python code run.")
    vllm_server_kwargs: Annotated[dict[str, Any], Json] | None = option(None, "More flags for `vllm serve`.")
    vllm_executable: Location | None = option(None, "The `vllm` program, if it is not found by itself.")
    env_vars: Annotated[dict[str, str], Json] | None = option(None, "The engine's extra environment.")
    max_engine_restarts: NonNegativeInt = option(
        8, "Restarts of a replica after a crash or a hang. An hour of serving resets the count."
    )
    startup_timeout_secs: PositiveFloat = option(1200.0, "The longest that the engine may take to start.")
    keep_engine_secs: NonNegativeFloat | None = option(
        None, "Leave the engine running for this many idle seconds. `try` takes 600 if not given."
    )


class EngineOptions(ServerOptions, ModelOptions):
    """A model, the server that runs it, and how the server is called."""

    title = "Requests"

    api_key_secret: SecretName | None = option(
        None, "The key for `endpoint` in Secret Manager, as `projects/P/secrets/S[/versions/V]`."
    )
    max_in_flight: PositiveInt | None = option(
        None,
        "The most open requests on an engine. By default twice what vLLM runs at once, or 256 by URL.",
    )
    max_request_retries: NonNegativeInt = option(8, "Retries after a 429, a 5xx or a dropped connection.")
    request_timeout_secs: PositiveFloat = option(1800.0, "The longest that one request may take.")

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if self.endpoint:
            # `reasoning_parser` still says that there is thinking to keep.
            managed = {**ServerOptions.model_fields, **ModelOptions.model_fields}
            unused = [name for name in managed if name not in ("model_name", "endpoint", "reasoning_parser")]
            self.refuse(*unused, because="with endpoint, whose servers are already running")
        else:
            self.refuse("api_key_secret", because="without endpoint")
        return self


class AdapterOptions(Options):
    title = "Adapters"

    adapters: Annotated[dict[str, Location], Json] | None = option(
        None, 'LoRA adapters by name, from any place that a model can be: `{"legal": "org/name"}`.'
    )
    adapter_column: str | None = option(
        None, "The column that names each row's adapter. A row with none gets the model itself.", min_length=1
    )

    @model_validator(mode="after")
    def _check_adapters(self) -> Self:
        if self.adapters is None:
            self.refuse("adapter_column", because="without adapters")
        elif not self.adapters or any(not name or name != name.strip() for name in self.adapters):
            raise ConfigurationError("adapters: expected one or more names, with no space around any")
        return self


Shards = PositiveInt | Mapping[Any, PositiveInt] | Callable[[Any], int]


class BatchingOptions(Options):
    title = "Batching"

    prefix_batching: Literal["auto", "ordered", "keyed", "off"] = option(
        "auto", "`auto` is `ordered` for bounded input and `keyed` for streams."
    )
    key_fn: Callable[[Any], Any] | str | None = option(
        None, "A function of the row that names its prefix, or `file.py:name` or `module:name`."
    )
    prefix_column: str | None = option(None, "A column whose equal values mean a shared prefix.")
    prefix_char_len: PositiveInt = option(128, "Keyed: how many leading characters make the key.")
    prefix_delimiters: Texts = option(("\n\n",), "Keyed: the key ends at the earliest of these.")
    prefix_shards: Annotated[Shards, Json] = option(8, "Keyed: how many shards a hot key spreads over.")
    batch_size: PositiveInt = option(512, "The most requests in a batch.")
    max_batch_duration_secs: PositiveFloat = option(1.0, "Streams: the longest that a row waits for a batch.")

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        self.at_most_one("key_fn", "prefix_column")
        if self.given("key_fn", "prefix_column"):
            self.refuse("prefix_char_len", "prefix_delimiters", because="with a key of your own")
        if self.prefix_batching == "off":
            self.refuse("key_fn", "prefix_column", because='with prefix_batching="off"')
        return self


class OutputOptions(Options):
    title = "Output"

    output_column: str = option(
        "model_output", "The answer's column, and the stem of the others.", min_length=1
    )
    output_schema: Any = option(None, "The answer's type: DDL, JSON Schema, pydantic, Spark or Arrow.")
    output_schema_file: Location | None = option(None, "A file that holds `output_schema`.")
    output_choices: Names | None = option(None, "The labels that an answer must be one of.")
    output_choices_file: Location | None = option(None, "A file of `output_choices`, one on each line.")
    choice_probabilities: bool = option(False, "Add a column with each of `output_choices`' probability.")
    output_formatter: Any = option(None, "A function that makes the answer: `file.py:name` or `module:name`.")
    pk_column: Names | None = option(None, "The column or columns that identify a row.")
    keep_columns: Names | None = option(None, "The input columns to carry through. All if not given.")

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        self.at_most_one("output_schema", "output_schema_file", "output_choices", "output_choices_file")
        if self.choice_probabilities and not self.given("output_choices", "output_choices_file"):
            self.refuse("choice_probabilities", because="without output_choices")
        return self
