"""The few shapes that training pads its batches to. Each costs one compilation of the step."""

import math
from collections.abc import Callable, Iterable

import numpy as np

FEWEST_BUCKETS, MOST_BUCKETS = 4, 12
_WORK_OF_A_COMPILATION = 1.5e8  # examples x layers x width², which take a CPU about as long
_THREE_COMPILATIONS = 18  # seconds, side by side
_WIDTH_STEP, _SLOT_STEP = 8, 4
_PERCENTILES = (*range(0, 96, 4), 96, 97, 98, 99, 99.5, 99.8, 100)  # The tail costs most.


def bucket_count(examples_seen: int, layers: int, width: int) -> int:
    """Padding falls as 1 / count and compiling grows with it, so the best count is a root."""
    count = math.sqrt(examples_seen * layers * width**2 / _WORK_OF_A_COMPILATION)
    return min(max(int(count), FEWEST_BUCKETS), MOST_BUCKETS)


def count_within(seconds: float) -> int:
    """Likewise, for a run of this length."""
    return min(max(int(math.sqrt(seconds / _THREE_COMPILATIONS)), 1), MOST_BUCKETS)


def bucket_widths(lengths: np.ndarray, limit: int, count: int) -> np.ndarray:
    """Of the sources, ascending."""
    rounded = np.minimum(lengths + -lengths % _WIDTH_STEP, limit)
    candidates, counts = np.unique(rounded, return_counts=True)

    def padded_size(widths: np.ndarray) -> int:
        widths = np.sort(widths)
        return int(counts @ widths[np.searchsorted(widths, candidates)])

    return np.sort(_most_saving(candidates[-1], candidates, padded_size, count))


def bucket_shapes(
    lengths: np.ndarray, limits: tuple[int, int], count: int, slot_cost: float | None = None
) -> np.ndarray:
    """(source width, slots) for lengths [examples, 2], the cheapest first.

    `slot_cost` is a slot's in one stream, beside a source token's. In blocks a slot stands twice.
    """
    steps, slot_cost = ((2, 2), slot_cost) if slot_cost else ((_WIDTH_STEP, _SLOT_STEP), 2)
    rounded = np.minimum(lengths + -lengths % steps, limits)
    needed, counts = np.unique(rounded, axis=0, return_counts=True)
    # Percentiles keep the candidates few where lengths vary widely.
    sides = np.percentile(rounded, _PERCENTILES, axis=0, method="higher").T
    candidates = [(w, t) for w in np.unique(sides[0]) for t in np.unique(sides[1])]

    def cheapest_first(shapes: np.ndarray) -> np.ndarray:
        return shapes[np.argsort(shapes @ (1, slot_cost), kind="stable")]

    def padded_size(shapes: np.ndarray) -> int:
        shapes = cheapest_first(shapes)
        return int(counts @ (shapes @ (1, slot_cost))[first_that_fits(shapes, needed)])

    chosen = _most_saving(candidates[-1], candidates, padded_size, count)
    # An early choice was made without the later ones, so each is made again beside the others.
    for _ in range(3 * (len(chosen) - 1)):
        others = np.delete(chosen, 1, axis=0)
        chosen = min((np.array([*others, each]) for each in candidates), key=padded_size)
    return cheapest_first(chosen)


def first_that_fits(shapes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return (lengths[..., None, :] <= shapes).all(axis=-1).argmax(axis=-1)


def _most_saving(
    largest: object,
    candidates: Iterable[object],
    padded_size: Callable[[np.ndarray], int],
    count: int,
) -> np.ndarray:
    """Up to `count`, each in turn the one that saves the most padding."""
    chosen, most_left = np.array([largest]), 0.95 if count <= FEWEST_BUCKETS else 0.995
    for _ in range(count - 1):
        best = min((np.array([*chosen, each]) for each in candidates), key=padded_size)
        if padded_size(best) > most_left * padded_size(chosen):
            break  # Too little is saved to pay for another compilation.
        chosen = best
    return chosen
