"""All that a call to generate asks for, in one object. No JAX, since the flags are read from it."""

import dataclasses
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bison_jax.errors import UserError, suggest

if TYPE_CHECKING:
    from jax import Array

    from bison_jax.decoding.strategies import Strategy
    from bison_jax.runtime.shapes import Bool, Int
    from bison_jax.text.tokenizer import SpecialTokens

# An option is data, shapes the program (another value compiles again), or stays on the host.
DATA, PROGRAM, HOST = "data", "program", "host"
_LARGEST = 2**31 - 1
_SAMPLING = {"temperature", "top_k", "top_p"}
_OPTIONAL = {*_SAMPLING, "template", "drafts", "max_length"}


def _control(default: Any, shown: str, use: str = DATA, low: int = 0, high: int = _LARGEST) -> Any:
    """An option that users set, as a keyword or as the flag `--name SHOWN`."""
    return field(default=default, metadata={"shown": shown, "use": use, "range": (low, high)})


def _option(use: str, default: Any = dataclasses.MISSING) -> Any:
    return field(default=default, metadata={"use": use})


@dataclass(frozen=True, kw_only=True)
class Options:
    temperature: float = _control(1.0, "T", high=1000)
    top_k: int = _control(_LARGEST, "K", low=1)
    top_p: float = _control(1.0, "P", high=1)
    samples: int = _control(1, "N", HOST, low=1, high=10_000)  # per source
    seed: int = _control(0, "N", HOST)
    min_length: int = _control(0, "N")
    max_length: int = _control(_LARGEST, "N", HOST, low=1)
    no_repeat_ngram: int = _control(0, "N", PROGRAM)  # no run so long occurs twice; 0 allows all
    beams: int = _control(1, "N", PROGRAM, low=1, high=256)
    best: int = _control(1, "N", HOST, low=1, high=256)  # outputs per source, of the beams
    length_penalty: float = _control(1.0, "X", high=10)  # Beams are ranked by score / length ** X.
    drafts: int = _control(0, "N", PROGRAM, high=64)  # the tokens to guess in a pass
    template: str = _control("", '"Do you _ _?"', HOST)  # Each example takes its own to the loop.

    strategy: "Strategy" = _option(PROGRAM)
    is_sampling: bool = _option(PROGRAM, False)
    batch_size: int | None = _option(HOST, None)
    chooses_drafts: bool = _option(HOST, False)  # by the number of rows, since the user has not
    guide: "Int[Array, 'size 3'] | None" = _option(DATA, None)  # for the guesses
    special: "SpecialTokens" = _option(PROGRAM)
    banned: tuple[int, ...] = _option(PROGRAM)  # the tokens that are never written
    slot_ids: "Int[Array, 'T']" = _option(DATA)  # what an output starts as, without a template
    length: int = _option(DATA)  # the slots that it may fill
    # With templates: the tokens that go on with a word, and so may not follow a fixed one.
    continuations: "Bool[Array, 'V'] | None" = _option(DATA, None)
    first_slot_starts_word: bool = _option(DATA, True)

    @property
    def has_templates(self) -> bool:
        return self.continuations is not None

    def flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        """For JAX: what is traced, and what the program is compiled for."""
        data, program = ([getattr(self, name) for name in _names(use)] for use in (DATA, PROGRAM))
        return data, tuple(program)

    @classmethod
    def unflatten(cls, program: tuple[Any, ...], data: Iterable[Any]) -> "Options":
        return cls(**dict(zip(_names(DATA) + _names(PROGRAM), (*data, *program), strict=True)))


CONTROLS = {each.name: each for each in dataclasses.fields(Options) if "shown" in each.metadata}


def _names(use: str) -> list[str]:
    return [each.name for each in dataclasses.fields(Options) if each.metadata["use"] == use]


def checked_controls(given: dict[str, Any]) -> dict[str, Any]:
    """A user's keyword arguments as fields of `Options`."""
    for name in given.keys() - CONTROLS:
        raise UserError(f"Unknown argument {name}. {suggest(name, CONTROLS)}")
    unset = {name for name in _OPTIONAL if given.get(name) is None}
    controls = {name: _checked(name, value) for name, value in given.items() if name not in unset}
    temperature, has_samples = controls.get("temperature", 1.0), controls.get("samples", 1) > 1
    if controls.get("top_p") == 0:
        raise UserError("top_p must be above 0. For the most probable token, leave it out.")
    if temperature == 0 and has_samples:
        raise UserError("At temperature 0 all samples are the same. Raise it, or ask for one.")
    is_sampling = temperature > 0 and (has_samples or bool(_SAMPLING - unset))
    best = controls.get("best", 1)
    beams = controls.setdefault("beams", best)
    if best > beams:
        raise UserError(f"best is {best}, but there are only {beams} beams. Raise beams.")
    if beams > 1 and is_sampling:
        raise UserError("Beam search does not sample. Drop beams and best, or what samples.")
    return controls | {"temperature": max(temperature, 1e-6), "is_sampling": is_sampling}


def _checked(name: str, value: Any) -> Any:
    kind: Any = CONTROLS[name].type
    if kind is str:
        if not isinstance(value, Iterable) or isinstance(value, (dict, set, bytes)):
            raise UserError(f"{name} must be text or a list, not {value!r:.40}.")
        return value
    low, high = CONTROLS[name].metadata["range"]
    is_number = isinstance(value, numbers.Real if kind is float else numbers.Integral)
    if not (is_number and not isinstance(value, bool) and low <= value <= high):
        what = "a number" if kind is float else "a whole number"
        raise UserError(f"{name} must be {what} from {low} to {high}, not {value!r:.40}.")
    return kind(value)
