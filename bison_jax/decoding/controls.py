"""The options with which users steer generation. No JAX, since the flags are read from here."""

import dataclasses
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bison_jax.errors import UserError, suggest

LARGEST = 2**31 - 1


def _control(default: Any, kind: type, shown: str, low: int = 0, high: int = LARGEST) -> Any:
    """A keyword argument, and the flag `--name SHOWN`."""
    return field(default=default, metadata={"kind": kind, "shown": shown, "range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Controls:
    temperature: float | None = _control(None, float, "T", high=1000)
    top_k: int | None = _control(None, int, "K", low=1)
    top_p: float | None = _control(None, float, "P", high=1)
    samples: int = _control(1, int, "N", low=1, high=10_000)  # for each source
    seed: int = _control(0, int, "N")
    min_length: int = _control(0, int, "N")
    max_length: int | None = _control(None, int, "N", low=1)
    no_repeat_ngram: int = _control(0, int, "N")  # No run so long occurs twice; 0 allows all.
    beams: int = _control(1, int, "N", low=1, high=256)
    best: int = _control(1, int, "N", low=1, high=256)  # outputs for each source, of the beams
    length_penalty: float = _control(1.0, float, "X", high=10)  # Beams rank by score / length ** X.
    drafts: int | None = _control(None, int, "N", high=64)  # guesses a pass; None goes by the rows
    cut: bool | None = _control(None, bool, "")  # of a source that does not fit; None: the model's
    template: Any = _control(None, str, '"Do you _ _?"')  # one for all sources, or one for each

    @classmethod
    def of(cls, **given: Any) -> "Controls":
        """From a user's keyword arguments, which are checked."""
        for name in given.keys() - CONTROLS:
            raise UserError(f"Unknown argument {name}. {suggest(name, CONTROLS)}")
        values = {name: _checked(name, value) for name, value in given.items()}
        controls = cls(**{"beams": values.get("best", 1)} | values)
        if controls.top_p == 0:
            raise UserError("top_p must be above 0. For the most probable token, leave it out.")
        if controls.temperature == 0 and controls.samples > 1:
            raise UserError("At temperature 0 all samples are the same. Raise it, or ask for one.")
        if controls.best > controls.beams:
            raise UserError(
                f"best is {controls.best}, but there are only {controls.beams} beams. Raise beams."
            )
        if controls.beams > 1 and controls.is_sampling:
            raise UserError("Beam search does not sample. Drop beams and best, or what samples.")
        idle = [] if controls.is_sampling else ["seed", "top_k", "top_p"]
        for name in [*idle, *(["length_penalty"] if controls.beams == 1 else [])]:
            if getattr(controls, name) != CONTROLS[name].default:
                needed = "a temperature above 0" if name in idle else "beams"
                raise UserError(
                    f"{name} has no effect without {needed}. Add that, or leave it out."
                )
        return controls

    @property
    def is_sampling(self) -> bool:
        if self.temperature is not None:
            return self.temperature > 0
        return self.samples > 1 or self.top_k is not None or self.top_p is not None


CONTROLS = {each.name: each for each in dataclasses.fields(Controls)}


def _checked(name: str, value: Any) -> Any:
    control = CONTROLS[name]
    kind, (low, high) = control.metadata["kind"], control.metadata["range"]
    if value is None and control.default is None:
        return None
    if kind is bool:
        if not isinstance(value, bool):
            raise UserError(f"{name} must be true or false, not {value!r:.40}.")
        return value
    if kind is str:
        if not isinstance(value, Iterable) or isinstance(value, (dict, set, bytes)):
            raise UserError(f"{name} must be text or a list, not {value!r:.40}.")
        return value
    is_number = isinstance(value, numbers.Real if kind is float else numbers.Integral)
    if not (is_number and not isinstance(value, bool) and low <= value <= high):
        what = "a number" if kind is float else "a whole number"
        raise UserError(f"{name} must be {what} from {low} to {high}, not {value!r:.40}.")
    return kind(value)
