"""What each route takes. FastAPI checks a request against these, and `Controls` the values."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from bison_jax.decoding.controls import CONTROLS
from bison_jax.errors import suggest
from bison_jax.serving import limits

Text = Annotated[str, Field(max_length=limits.CHARACTERS)]
Texts = Annotated[list[Text], Field(min_length=1, max_length=limits.SOURCES)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        """One that is null counts as left out."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() - cls.model_fields:
            raise ValueError(f"Unknown field {name[:40]!r}. {suggest(name[:40], cls.model_fields)}")
        return given


class Steered(Body):
    strategy: Annotated[str, Field(max_length=40)] | None = None
    template: Text | list[Any] | None = None

    @field_validator("strategy")
    @classmethod
    def _built_in(cls, strategy: str) -> str:
        if ":" in strategy:
            raise ValueError("A request can name only a strategy that is built in.")
        return strategy

    @field_validator("template")
    @classmethod
    def _short(cls, template: object) -> object:
        if len(str(template)) > limits.CHARACTERS:
            raise ValueError(f"The templates are longer than {limits.CHARACTERS:,} characters.")
        return template

    def controls(self) -> dict[str, Any]:
        """The keyword arguments of `generate` that were given."""
        return self.model_dump(include={*CONTROLS, "strategy"}, exclude_unset=True)


_NUMBERS: dict[str, Any] = {
    name: (control.metadata["kind"], control.default)
    for name, control in CONTROLS.items()
    if name != "template"
}
Controlled: Any = create_model("Controlled", __base__=Steered, **_NUMBERS)


class Generate(Controlled):
    sources: Texts
    log_probs: bool = False


class Score(Body):
    sources: Texts
    targets: Texts
    cut: bool | None = None


class OpenAi(Controlled):
    """OpenAI's fields, and our controls, which its client sends as `extra_body`."""

    stop: Annotated[list[Text], Field(max_length=limits.SOURCES)] = Field([])
    max_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=limits.OUTPUTS)] = 1
    logprobs: int | bool | None = None
    stream: bool = False
    # These make no difference.
    model: str = ""
    user: str = ""
    stream_options: dict[str, Any] = Field({})
    # And these can have no other value.
    best_of: int = 1
    echo: bool = False
    suffix: str = ""
    logit_bias: dict[str, Any] = Field({})
    frequency_penalty: float = 0
    presence_penalty: float = 0

    @field_validator("prompt", "stop", mode="before", check_fields=False)
    @classmethod
    def _listed(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator(
        "best_of", "echo", "suffix", "logit_bias", "frequency_penalty", "presence_penalty"
    )
    @classmethod
    def _neutral(cls, value: object, info: Any) -> object:
        if value != cls.model_fields[info.field_name].default:
            raise ValueError(f"This server has no {info.field_name}. Leave it out.")
        return value

    def controls(self) -> dict[str, Any]:
        """As these clients mean them: they send a seed or top_p whether or not they sample."""
        given = super().controls() | ({} if self.limit is None else {"max_length": self.limit})
        count = given.pop("samples", self.n)
        is_asked = "temperature" in given or "top_k" in given or "top_p" in given or count > 1
        if not is_asked or 0 in (given.get("temperature"), given.get("top_p")):
            return {
                k: x for k, x in given.items() if k not in ("seed", "temperature", "top_k", "top_p")
            }
        # Without a seed, they expect another sample each time.
        seed = given.get("seed", secrets.randbits(31)) % 2**31
        return given | {"seed": seed, "samples": count}

    @property
    def limit(self) -> int | None:
        return self.max_tokens


class Completion(OpenAi):
    prompt: Texts


class Part(BaseModel):
    type: Literal["text"]
    text: Text


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[Part]

    @property
    def text(self) -> str:
        return (
            self.content if isinstance(self.content, str) else "".join(x.text for x in self.content)
        )


class Chat(OpenAi):
    messages: Annotated[list[Message], Field(min_length=1, max_length=limits.SOURCES)]
    max_completion_tokens: int | None = None

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Explain(Steered):
    source: Text


class Turn(Body):
    """The server keeps no conversation, so the page sends all that was said, by both sides."""

    replies: Annotated[list[Text], Field(max_length=limits.SOURCES)]
