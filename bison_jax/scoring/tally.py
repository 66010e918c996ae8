"""Treats scores as functions of counts that add up over examples, so that they can be resampled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Scores = dict[str, Any]
References = Sequence[Sequence[str]]  # for each example, its gold texts

_RESAMPLE_COUNT = 1000
_RESAMPLE_SEED = 0  # It is fixed, so that two tallies of the same examples get the same resamples.
_INTERVAL_PERCENTILES = (2.5, 97.5)
_NORMAL_QUANTILE = 1.96  # at the upper one


class Tally(NamedTuple):
    """Holds each example's counts, and the function that turns their sums into scores."""

    counts: np.ndarray  # [examples, kinds of count]
    scores_of: Callable[[np.ndarray], dict[str, float]]  # takes [kinds of count]

    def scores(self) -> Scores:
        """Returns the scores over all examples, rounded."""
        sums = self.counts.sum(axis=0)
        return {name: _round(score) for name, score in self.scores_of(sums).items()}


def combine(first: Tally, second: Tally) -> Tally:
    """Returns one tally with the scores of both, which must count the same examples."""
    first_width = first.counts.shape[1]

    def scores_of(sums: np.ndarray) -> dict[str, float]:
        return first.scores_of(sums[:first_width]) | second.scores_of(sums[first_width:])

    return Tally(np.hstack([first.counts, second.counts]), scores_of)


def intervals(tally: Tally) -> Scores:
    """Returns the 95% bootstrap interval of each score."""
    return {name: _interval(values) for name, values in _resample_scores(tally).items()}


def interval_of_a_share(percentage: float, count: int) -> list[float]:
    """Returns Wilson's 95% interval for a percentage of so many examples."""
    share = percentage / 100
    added = _NORMAL_QUANTILE**2 / count
    centre = (share + added / 2) / (1 + added)
    half_width = np.sqrt(added * share * (1 - share) + added**2 / 4) / (1 + added)
    return [_round(100 * (centre - half_width)), _round(100 * (centre + half_width))]


def difference(first: Tally, second: Tally) -> Scores:
    """Returns the first's scores less the second's, with the intervals of those differences.

    Both are scored on the same resamples, which makes it a paired test.
    """
    first_scores = first.scores()
    second_scores = second.scores()
    result: Scores = {
        name: _round(first_scores[name] - second_scores[name]) for name in first_scores
    }
    first_resampled = _resample_scores(first)
    second_resampled = _resample_scores(second)
    result["intervals"] = {
        name: _interval(first_resampled[name] - second_resampled[name]) for name in first_resampled
    }
    return result


def _resample_scores(tally: Tally) -> dict[str, np.ndarray]:
    """Returns each score's value on every bootstrap resample of the examples."""
    random = np.random.default_rng(_RESAMPLE_SEED)
    example_count = len(tally.counts)
    values: dict[str, list[float]] = {}
    for _ in range(_RESAMPLE_COUNT):
        drawn = random.integers(example_count, size=example_count)
        times_drawn = np.bincount(drawn, minlength=example_count)
        for name, score in tally.scores_of(times_drawn @ tally.counts).items():
            values.setdefault(name, []).append(score)
    return {name: np.array(scores) for name, scores in values.items()}


def _interval(values: np.ndarray) -> list[float]:
    return [_round(bound) for bound in np.percentile(values, _INTERVAL_PERCENTILES)]


def _round(score: float) -> float:
    return round(float(score), 2)
