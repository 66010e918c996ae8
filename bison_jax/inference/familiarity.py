"""Tells whether a source is like the training sources, by its mean state in the encoder.

The measure is the Mahalanobis distance (Lee et al., 2018). Only the directions in which the
training sources vary most have a variance of their own. With all directions, a training source
would lie exactly in their span, and whoever has the model could confirm a guess at one.

An export copies this module into its bison.py.
"""

from typing import Any, NamedTuple

import numpy as np

_SOURCES_PER_DIRECTION = 6
_MAX_DIRECTIONS = 64
_SHRINKAGE = 0.1  # This share of the mean variance is added in every direction.
# A direction would give one or two sources away if they had more than this share of its variance.
_MAX_SHARE_OF_TWO_SOURCES = 0.5
_SAVED_DECIMALS = 4


class Familiarity(NamedTuple):
    centre: np.ndarray  # [H]
    directions: np.ndarray  # [K, H], each scaled by how much less a step along it counts
    variance: float  # in all other directions
    threshold: float = 0.0  # the distance beyond which a source is unfamiliar

    @classmethod
    def of(cls, states: np.ndarray) -> "Familiarity":
        """Describes the states [N, H] of the training sources. The threshold is left to be set."""
        source_count, width = states.shape
        centre = states.mean(axis=0)
        loadings, singular_values, directions = np.linalg.svd(states - centre, full_matrices=False)
        variances = singular_values**2 / source_count

        count = min(source_count // _SOURCES_PER_DIRECTION, width // 2, _MAX_DIRECTIONS)
        share_of_two = np.sort(loadings[:, :count] ** 2, axis=0)[-2:].sum(axis=0)
        kept = np.flatnonzero(share_of_two <= _MAX_SHARE_OF_TWO_SOURCES)
        added = _SHRINKAGE * variances.sum() / width + 1e-12
        variance = variances[count:].sum() / (width - count) + added
        scales = np.sqrt(np.maximum(1 - variance / (variances[kept] + added), 0))
        return cls(centre, scales[:, None] * directions[kept], float(variance))

    def distances(self, states: np.ndarray) -> np.ndarray:
        """Returns the squared distance of each of the states [..., H]."""
        offsets = states - self.centre
        explained = ((offsets @ self.directions.T) ** 2).sum(axis=-1)
        return ((offsets**2).sum(axis=-1) - explained) / self.variance

    def is_unfamiliar(self, state: np.ndarray) -> bool:
        return bool(self.distances(state) > self.threshold)

    def as_json(self) -> dict[str, Any]:
        return {
            "centre": self.centre.astype(float).round(_SAVED_DECIMALS).tolist(),
            "directions": self.directions.astype(float).round(_SAVED_DECIMALS).tolist(),
            "variance": self.variance,
            "threshold": self.threshold,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Familiarity":
        centre = np.array(saved["centre"], np.float32)
        directions = np.array(saved["directions"], np.float32).reshape(-1, len(centre))
        return cls(centre, directions, float(saved["variance"]), float(saved["threshold"]))
