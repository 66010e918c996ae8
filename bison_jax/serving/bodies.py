"""Defines the body that each route takes.

FastAPI checks the fields and types of a request against these classes, and `Controls` later checks
the values. The name and the docstring of a public route's class are published in /openapi.json,
which is why those classes are described in comments.
"""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from bison_jax.data.nested import keys_and_values
from bison_jax.decoding.controls import CONTROLS
from bison_jax.errors import suggest
from bison_jax.serving import limits

JsonObject = dict[str, Any]
Text = Annotated[str, Field(max_length=limits.MAX_CHARACTERS)]
Texts = Annotated[list[Text], Field(max_length=limits.MAX_TEXTS)]
NonEmptyTexts = Annotated[list[Text], Field(min_length=1, max_length=limits.MAX_TEXTS)]

_MAX_STRATEGY_CHARACTERS = 40
_MAX_QUOTED_CHARACTERS = 40  # of an unknown field's name, in a refusal
_SEED_BITS = 31  # so that a seed fits an int32
_SAMPLING_CONTROLS = ("temperature", "top_k", "top_p")
# These of OpenAI's fields ask for what the server lacks, unless they have one of these values.
_NEUTRAL_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logit_bias": [{}],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "top_logprobs": [0],
    "store": [False],
    "modalities": [["text"], []],
    "functions": [[]],
    "function_call": ["none", "auto"],
}


class StrictBody(BaseModel):
    """Refuses unknown fields, and values of another type. A null counts as left out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unknown_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        fields = {name: value for name, value in body.items() if value is not None}
        for name in fields:
            if name not in cls.model_fields:
                quoted = name[:_MAX_QUOTED_CHARACTERS]
                raise ValueError(f"Unknown field {quoted!r}. {suggest(quoted, cls.model_fields)}")
        return fields


class StrategyBody(StrictBody):
    """Takes a strategy and a template, which are all the controls that the page has."""

    strategy: Annotated[str, Field(max_length=_MAX_STRATEGY_CHARACTERS)] | None = None
    template: Text | list[Any] | None = None

    @field_validator("strategy")
    @classmethod
    def _refuse_custom_strategy(cls, strategy: str) -> str:
        if ":" in strategy:  # `module:function` would let a client choose code to run.
            raise ValueError("A request can name only a strategy that is built in.")
        return strategy

    @field_validator("template")
    @classmethod
    def _refuse_long_templates(cls, template: object) -> object:
        if len(str(template)) > limits.MAX_CHARACTERS:
            raise ValueError(f"The templates are longer than {limits.MAX_CHARACTERS:,} characters.")
        return template

    def controls(self) -> dict[str, Any]:
        """Returns the controls that were given, as keyword arguments of `Model.generate`."""
        return self.model_dump(include={*CONTROLS, "strategy"}, exclude_unset=True)


# `ControlsBody` adds a field for every other control, with that control's type and default.
_CONTROL_FIELDS: dict[str, Any] = {
    name: (control.metadata["kind"], control.default)
    for name, control in CONTROLS.items()
    if name != "template"
}
ControlsBody: Any = create_model("ControlsBody", __base__=StrategyBody, **_CONTROL_FIELDS)


# The body of /generate.
class Generate(ControlsBody):
    sources: NonEmptyTexts
    log_probs: bool = False

    @field_validator("sources", mode="before")
    @classmethod
    def _read_objects(cls, sources: object) -> object:
        if not isinstance(sources, list):
            return sources
        return [keys_and_values(x, "sources") if isinstance(x, dict) else x for x in sources]


# The body of /score.
class Score(StrictBody):
    sources: NonEmptyTexts
    targets: NonEmptyTexts
    cut: bool | None = None


# A schema in it is not read, since a model writes the JSON that it has learnt.
class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Function(BaseModel):
    name: str


# Only its name is read, since a model makes the calls that it has learnt.
class Tool(BaseModel):
    function: Function


class OpenAiBody(ControlsBody):
    """Takes OpenAI's fields, and our controls, which its client sends as `extra_body`."""

    stop: Texts = Field([])
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_OUTPUTS)] = 1
    logprobs: int | bool | None = None
    stream: bool = False
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Tool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    # These are accepted, and make no difference.
    model: str = ""
    user: str = ""
    stream_options: dict[str, Any] = Field({})
    metadata: dict[str, Any] = Field({})
    prediction: dict[str, Any] = Field({})
    parallel_tool_calls: bool = True
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    reasoning_effort: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    verbosity: str = ""
    # These are accepted only with their values in `_NEUTRAL_VALUES`.
    best_of: int = 1
    echo: bool = False
    suffix: str = ""
    logit_bias: dict[str, Any] = Field({})
    frequency_penalty: float = 0
    presence_penalty: float = 0
    top_logprobs: int = 0
    store: bool = False
    modalities: list[str] = Field(["text"])
    functions: list[Any] = Field([])
    function_call: str | dict[str, Any] = "none"

    @field_validator("prompt", "stop", mode="before", check_fields=False)
    @classmethod
    def _wrap_single_text(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator(*_NEUTRAL_VALUES)
    @classmethod
    def _require_neutral_value(cls, value: object, info: Any) -> object:
        if value not in _NEUTRAL_VALUES[info.field_name]:
            raise ValueError(f"This server has no {info.field_name}. Leave it out.")
        return value

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def controls(self) -> dict[str, Any]:
        """Returns the controls as OpenAI's clients mean them.

        Those send a seed or top_p whether or not they want sampling, and ask for greedy decoding
        with a temperature or top_p of 0.
        """
        controls = super().controls()
        if self.token_limit is not None:
            controls["max_length"] = self.token_limit
        samples = controls.pop("samples", self.n)

        mentions_sampling = samples > 1 or any(name in controls for name in _SAMPLING_CONTROLS)
        asks_for_greedy = controls.get("temperature") == 0 or controls.get("top_p") == 0
        if asks_for_greedy or not mentions_sampling:
            for name in ("seed", *_SAMPLING_CONTROLS):
                controls.pop(name, None)
            return controls

        # Without a seed, the clients expect another sample each time.
        seed = controls.get("seed", secrets.randbits(_SEED_BITS))
        controls["seed"] = seed % 2**_SEED_BITS
        controls["samples"] = samples
        return controls


# The body of /v1/completions.
class Completion(OpenAiBody):
    prompt: NonEmptyTexts


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = Field(None, description="A text, or a list of parts that are texts.")
    tool_calls: list[Any] | None = None


# The body of /v1/chat/completions.
class Chat(OpenAiBody):
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.MAX_TEXTS)]
    max_completion_tokens: int | None = None  # OpenAI's newer name for max_tokens

    @property
    def token_limit(self) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return self.max_tokens


class PageExplain(StrategyBody):
    """Asks for one output, with what each of its tokens drew on."""

    source: Text


class PageTurn(StrictBody):
    """Asks whose turn it is. The server keeps no conversation, so the page sends all of it."""

    replies: Texts  # all that was said, by both sides
