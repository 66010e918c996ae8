"""Users steer generation with the controls.

This module imports no JAX, since the command line reads its flags from here.
"""

import dataclasses
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bison_jax.errors import UserError, suggest

MAX_INT32 = 2**31 - 1


def _control(default: Any, kind: type, shown: str, low: int = 0, high: int = MAX_INT32) -> Any:
    """Declares a field that becomes a keyword argument, and the flag `--name SHOWN`."""
    return field(default=default, metadata={"kind": kind, "shown": shown, "range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Controls:
    """These are the options of one call to generate."""

    temperature: float | None = _control(None, float, "T", high=1000)
    top_k: int | None = _control(None, int, "K", low=1)
    top_p: float | None = _control(None, float, "P", high=1)
    samples: int = _control(1, int, "N", low=1, high=10_000)  # for each source
    seed: int = _control(0, int, "N")
    min_length: int = _control(0, int, "N")
    max_length: int | None = _control(None, int, "N", low=1)
    # No run of this many tokens occurs twice. 0 allows all.
    no_repeat_ngram: int = _control(0, int, "N")
    beams: int = _control(1, int, "N", low=1, high=256)
    # How many of the beams are returned for each source.
    best: int = _control(1, int, "N", low=1, high=256)
    # Beams are ranked by score / length ** X.
    length_penalty: float = _control(1.0, float, "X", high=10)
    # How many guesses a pass checks. With None, that depends on the number of rows.
    drafts: int | None = _control(None, int, "N", high=64)
    # Whether a source that does not fit is cut. With None, the model's setting decides.
    cut: bool | None = _control(None, bool, "")
    # One template for all sources, or a list with one for each.
    template: Any = _control(None, str, '"Do you _ _?"')

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "Controls":
        """Checks a user's keyword arguments, and returns them as controls."""
        for name in arguments:
            if name not in CONTROLS:
                raise UserError(f"Unknown argument {name}. {suggest(name, CONTROLS)}")
        values = {name: _checked_value(name, value) for name, value in arguments.items()}
        values.setdefault("beams", values.get("best", 1))
        controls = cls(**values)
        controls._check_for_conflicts()
        controls._check_that_all_have_effect()
        return controls

    @property
    def is_sampling(self) -> bool:
        if self.temperature is not None:
            return self.temperature > 0
        return self.samples > 1 or self.top_k is not None or self.top_p is not None

    def _check_for_conflicts(self) -> None:
        if self.top_p == 0:
            raise UserError("top_p must be above 0. For the most probable token, leave it out.")
        if self.temperature == 0 and self.samples > 1:
            raise UserError("At temperature 0 all samples are the same. Raise it, or ask for one.")
        if self.best > self.beams:
            raise UserError(
                f"best is {self.best}, but there are only {self.beams} beams. Raise beams."
            )
        if self.beams > 1 and self.is_sampling:
            raise UserError("Beam search does not sample. Drop beams and best, or what samples.")

    def _check_that_all_have_effect(self) -> None:
        if not self.is_sampling:
            for name in ("seed", "top_k", "top_p"):
                self._refuse_if_set(name, needs="a temperature above 0")
        if self.beams == 1:
            self._refuse_if_set("length_penalty", needs="beams")

    def _refuse_if_set(self, name: str, needs: str) -> None:
        if getattr(self, name) != CONTROLS[name].default:
            raise UserError(f"{name} has no effect without {needs}. Add that, or leave it out.")


CONTROLS = {control.name: control for control in dataclasses.fields(Controls)}


def _checked_value(name: str, value: Any) -> Any:
    """Returns a user's value as the control's type, or refuses it."""
    control = CONTROLS[name]
    if value is None and control.default is None:
        return None

    kind = control.metadata["kind"]
    if kind is bool:
        if not isinstance(value, bool):
            raise UserError(f"{name} must be true or false, not {value!r:.40}.")
        return value
    if kind is str:
        if not isinstance(value, Iterable) or isinstance(value, (dict, set, bytes)):
            raise UserError(f"{name} must be text or a list, not {value!r:.40}.")
        return value

    low, high = control.metadata["range"]
    number_class = numbers.Real if kind is float else numbers.Integral
    is_number = isinstance(value, number_class) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        expected = "a number" if kind is float else "a whole number"
        raise UserError(f"{name} must be {expected} from {low} to {high}, not {value!r:.40}.")
    return kind(value)
