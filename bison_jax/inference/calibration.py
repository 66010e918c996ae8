"""Turns an output's score into its chance of being exactly right, as held-out rows showed.

The method is Platt's (1999). An export copies this module into its bison.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MIN_OUTPUTS = 40
_NEWTON_STEPS = 50
_PRIOR_WEIGHTS = np.array([1.0, 0.0])  # the slope and bias that give the model's own probability
_MIN_SCORE = -30
_MAX_SCORE = -1e-4  # Nearer to 0, the digits of a score are noise.


class Calibration(NamedTuple):
    """A calibration is a logistic regression on the log-odds that the model gives its output."""

    slope: float
    bias: float

    @classmethod
    def of(cls, scores: Sequence[float], is_right: Sequence[bool]) -> "Calibration | None":
        """Fits the regression to scored outputs. Returns None if they are too few to tell."""
        if len(scores) < _MIN_OUTPUTS:
            return None

        inputs = np.stack([_log_odds(scores), np.ones(len(scores))], axis=1)  # [outputs, 2]
        labels = np.array(is_right)
        weights = np.zeros(2)
        for _ in range(_NEWTON_STEPS):
            chances = _sigmoid(inputs @ weights)
            # What is added to each product is a unit normal prior on the weights, so that a few
            # errors move the curve little.
            gradient = inputs.T @ (labels - chances) + _PRIOR_WEIGHTS - weights
            curvature = (inputs.T * (chances * (1 - chances))) @ inputs + np.eye(2)
            weights += np.linalg.solve(curvature, gradient)
        slope, bias = weights.tolist()
        return cls(round(slope, 4), round(bias, 4))

    def p_correct(self, scores: Sequence[float]) -> float:
        """Returns the chance that the outputs of all of a source's pieces are right."""
        chances = _sigmoid(self.slope * _log_odds(scores) + self.bias)
        return float(chances.prod())


def _log_odds(scores: Sequence[float]) -> np.ndarray:
    """Returns log(p / (1 - p)) for each score, which is log(p)."""
    clipped = np.clip(scores, _MIN_SCORE, _MAX_SCORE)
    return clipped - np.log(-np.expm1(clipped))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))
