"""From an output's score to its chance of being exactly right, as dev showed (Platt, 1999)."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

_FEWEST = 5  # right outputs, and wrong ones
_MANY = 50  # right outputs, which tell enough however few are wrong
_OWN = np.array([1.0, 0.0])  # the slope and bias that give the model's own probability
_SUREST = -1e-4  # as a score. Beyond it the digits are noise.


class Calibration(NamedTuple):
    slope: float
    bias: float

    @classmethod
    def of(cls, scores: Sequence[float], is_right: Sequence[bool]) -> Self | None:
        """A logistic regression on the model's own log-odds. None if too little is known."""
        right, wrong = sum(is_right), len(is_right) - sum(is_right)
        if min(right, wrong) < _FEWEST and right < _MANY:
            return None
        inputs, weights = np.stack([_log_odds(scores), np.ones(len(scores))], axis=1), np.zeros(2)
        for _ in range(50):  # Newton's steps
            found = _sigmoid(inputs @ weights)
            curvature = inputs.T * (found * (1 - found)) @ inputs + np.eye(2)
            # The second term is a unit normal prior, so that few errors move the curve little.
            gradient = inputs.T @ (np.array(is_right) - found) + _OWN - weights
            weights += np.linalg.solve(curvature, gradient)
        return cls(*(round(float(weight), 4) for weight in weights))

    def p_correct(self, scores: Sequence[float]) -> float:
        """That the outputs of all of a source's pieces are right."""
        return float(_sigmoid(self.slope * _log_odds(scores) + self.bias).prod())


def _log_odds(scores: Sequence[float]) -> np.ndarray:
    clipped = np.clip(scores, -30, _SUREST)
    return clipped - np.log(-np.expm1(clipped))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))
