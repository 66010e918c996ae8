"""What a user can ask of generation beside the strategy. No JAX, so the commands check it early."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from bison_jax.errors import UserError


@dataclass(frozen=True)
class Controls:
    temperature: float | None = None  # 0 is greedy; unset is too, unless the next three sample
    top_k: int | None = None
    top_p: float | None = None
    samples: int = 1  # per source
    seed: int = 0
    min_length: int = 0  # tokens
    no_repeat_ngram: int = 0  # no run of so many tokens occurs twice; 0 allows all
    template: str | None = None

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or getattr(Controls, name) is not None:
                _check(name, value, kind, low, high)
        if self.top_p == 0:
            raise UserError("top_p must be above 0. For the most probable token, leave it out.")
        if self.temperature == 0 and self.samples > 1:
            raise UserError("At temperature 0 all samples are the same. Raise it, or ask for one.")
        if not isinstance(self.template, (str, type(None))):
            raise UserError(f"template must be text, not {self.template!r}.")

    @property
    def is_sampling(self) -> bool:
        if self.temperature is not None:
            return self.temperature > 0
        return self.top_k is not None or self.top_p is not None or self.samples > 1


_LARGEST = 2**31 - 1
_RANGES = {
    "temperature": (numbers.Real, 0, 1000),
    "top_k": (numbers.Integral, 1, _LARGEST),
    "top_p": (numbers.Real, 0, 1),
    "samples": (numbers.Integral, 1, 10_000),
    "seed": (numbers.Integral, 0, _LARGEST),
    "min_length": (numbers.Integral, 0, _LARGEST),
    "no_repeat_ngram": (numbers.Integral, 0, _LARGEST),
}


def _check(name: str, value: Any, kind: type, low: float, high: float) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):  # type: ignore[arg-type,operator]
        what = "a number" if kind is numbers.Real else "a whole number"
        raise UserError(f"{name} must be {what} from {low} to {high}, not {value!r}.")
