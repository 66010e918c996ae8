"""Chooses the few shapes that training pads its batches to.

More shapes mean less padding, but each costs one compilation of the train step.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

MIN_BUCKETS = 4
MAX_BUCKETS = 12

# A bucket's sizes are multiples of these.
_WIDTH_STEP = 8
_SLOT_STEP = 4
_STEP_IN_ONE_STREAM = 2  # for both the width and the slots

_SLOT_COST_IN_BLOCKS = 2  # in source tokens, since each slot stands in the sequence twice

# These percentiles of the lengths are tried as sizes. They are dense in the tail, which costs most.
_CANDIDATE_PERCENTILES = (*range(0, 96, 4), 96, 97, 98, 99, 99.5, 99.8, 100)

# Another bucket pays for its compilation if it shrinks the padded size to at most this share.
_MAX_SIZE_RATIO_WITH_FEW_BUCKETS = 0.95
_MAX_SIZE_RATIO_WITH_MANY_BUCKETS = 0.995
_REFINEMENT_ROUNDS = 3

_Size = TypeVar("_Size", int, np.ndarray)
_PaddedSize = Callable[[np.ndarray], int]  # the size of all examples, once padded to these buckets


def bucket_widths(lengths: np.ndarray, limit: int, count: int) -> np.ndarray:
    """Returns up to `count` widths for sources of these lengths, in ascending order."""
    rounded = np.minimum(round_up(lengths, _WIDTH_STEP), limit)
    needed_widths, example_counts = np.unique(rounded, return_counts=True)

    def padded_size(widths: np.ndarray) -> int:
        widths = np.sort(widths)
        padded_widths = widths[np.searchsorted(widths, needed_widths)]
        return int(example_counts @ padded_widths)

    return np.sort(_choose_greedily(list(needed_widths), padded_size, count))


def bucket_shapes(
    lengths: np.ndarray, limits: tuple[int, int], count: int, slot_cost: float | None = None
) -> np.ndarray:
    """Returns up to `count` pairs of (source width, slots), the cheapest first.

    `lengths` is [examples, 2], with each example's source length and target length. `slot_cost` is
    the cost of a slot relative to a source token's in one stream, and None in blocks.
    """
    if slot_cost:
        steps = np.array([_STEP_IN_ONE_STREAM, _STEP_IN_ONE_STREAM])
        token_costs = np.array([1, slot_cost])
    else:
        steps = np.array([_WIDTH_STEP, _SLOT_STEP])
        token_costs = np.array([1, _SLOT_COST_IN_BLOCKS])
    rounded = np.minimum(round_up(lengths, steps), limits)
    needed_shapes, example_counts = np.unique(rounded, axis=0, return_counts=True)
    candidates = _candidate_shapes(rounded)

    def cheapest_first(shapes: np.ndarray) -> np.ndarray:
        return shapes[np.argsort(shapes @ token_costs, kind="stable")]

    def padded_size(shapes: np.ndarray) -> int:
        shapes = cheapest_first(shapes)
        costs = shapes @ token_costs
        return int(example_counts @ costs[first_that_fits(shapes, needed_shapes)])

    chosen = _choose_greedily(candidates, padded_size, count)
    # An early choice was made without the later ones, so each is made again beside the others. The
    # largest shape stays at index 0. The one at index 1 is dropped, and its successor goes last.
    for _ in range(_REFINEMENT_ROUNDS * (len(chosen) - 1)):
        others = np.delete(chosen, 1, axis=0)
        chosen = _add_best_candidate(others, candidates, padded_size)
    return cheapest_first(chosen)


def first_that_fits(shapes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the index of the first of `shapes` [buckets, 2] that holds each pair of `lengths`."""
    fits = (lengths[..., None, :] <= shapes).all(axis=-1)  # [..., buckets]
    return fits.argmax(axis=-1)


def round_up(size: _Size, step: _Size | int) -> _Size:
    """Returns the smallest multiple of `step` that is at least `size`."""
    return size + (-size) % step


def _candidate_shapes(lengths: np.ndarray) -> list[np.ndarray]:
    """Returns the shapes that a bucket may have. The last one holds every example."""
    # Percentiles keep the candidates few where lengths vary widely.
    percentiles = np.percentile(lengths, _CANDIDATE_PERCENTILES, axis=0, method="higher")
    widths = np.unique(percentiles[:, 0])
    slot_counts = np.unique(percentiles[:, 1])
    return [np.array([width, slots]) for width in widths for slots in slot_counts]


def _choose_greedily(
    candidates: Sequence[np.ndarray], padded_size: _PaddedSize, count: int
) -> np.ndarray:
    """Returns up to `count` candidates, each in turn the one that saves the most padding.

    The choice starts with the last candidate, which must hold every example.
    """
    if count <= MIN_BUCKETS:
        max_size_ratio = _MAX_SIZE_RATIO_WITH_FEW_BUCKETS
    else:
        max_size_ratio = _MAX_SIZE_RATIO_WITH_MANY_BUCKETS
    chosen = np.array([candidates[-1]])
    for _ in range(count - 1):
        extended = _add_best_candidate(chosen, candidates, padded_size)
        if padded_size(extended) > max_size_ratio * padded_size(chosen):
            break  # Too little is saved to pay for another compilation.
        chosen = extended
    return chosen


def _add_best_candidate(
    chosen: np.ndarray, candidates: Sequence[np.ndarray], padded_size: _PaddedSize
) -> np.ndarray:
    extensions = (np.array([*chosen, candidate]) for candidate in candidates)
    return min(extensions, key=padded_size)
