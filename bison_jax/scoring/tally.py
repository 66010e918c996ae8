"""Scores as functions of counts that add up over examples, so that they can be resampled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Scores = dict[str, Any]
References = Sequence[Sequence[str]]  # of each example

_RESAMPLES = 1000
_PERCENTILES = (2.5, 97.5)


class Tally(NamedTuple):
    counts: np.ndarray  # [examples, kinds of count]
    scores_of: Callable[[np.ndarray], dict[str, float]]  # of their sums

    def scores(self) -> Scores:
        return _rounded(self.scores_of(self.counts.sum(axis=0)))


def joined(first: Tally, second: Tally) -> Tally:
    width = first.counts.shape[1]

    def scores_of(sums: np.ndarray) -> dict[str, float]:
        return first.scores_of(sums[:width]) | second.scores_of(sums[width:])

    return Tally(np.hstack([first.counts, second.counts]), scores_of)


def intervals(tally: Tally) -> Scores:
    """The 95% bootstrap interval of each score."""
    return {name: _interval(values) for name, values in _resampled(tally).items()}


def difference(first: Tally, second: Tally) -> Scores:
    """The first's scores less the second's. Both meet the same resamples: a paired test."""
    (ours, theirs), draws = (first.scores(), second.scores()), _resampled(second)
    return _rounded({name: ours[name] - theirs[name] for name in ours}) | {
        "intervals": {name: _interval(x - draws[name]) for name, x in _resampled(first).items()}
    }


def _resampled(tally: Tally) -> dict[str, np.ndarray]:
    random, size = np.random.default_rng(0), len(tally.counts)
    weights = (
        np.bincount(random.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES)
    )
    draws = [tally.scores_of(times @ tally.counts) for times in weights]
    return {name: np.array([draw[name] for draw in draws]) for name in draws[0]}


def _interval(values: np.ndarray) -> list[float]:
    return [round(float(bound), 2) for bound in np.percentile(values, _PERCENTILES)]


def _rounded(scores: dict[str, float]) -> Scores:
    return {name: round(float(value), 2) for name, value in scores.items()}
