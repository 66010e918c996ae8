"""A run learns the guide for its model's drafts from a sample of the training rows."""

import math
from collections.abc import Sequence

import numpy as np

from bison_jax.data.batches import Padded, pad
from bison_jax.decoding import guessing

# Learning takes time in proportion to pairs x source tokens x target tokens.
_MAX_WORK = 30_000_000
_MIN_PAIRS = 100
_MAX_PAIRS = 20_000


def learn_guide(
    sources: Sequence[list[int]], targets: Sequence[list[int]], source_numbers: np.ndarray
) -> tuple[guessing.Entries, float]:
    """Returns the guide, and the share of the tokens that it guesses.

    It reads pairs all over the file, and of long pairs fewer.
    """

    def sampled_rows(max_pairs: int) -> range:
        return range(0, len(sources), math.ceil(len(sources) / max_pairs))

    def sample(column: Sequence[list[int]], max_pairs: int) -> Padded[np.ndarray]:
        texts = [column[row] for row in sampled_rows(max_pairs)]
        return pad(texts, len(texts), max(len(ids) for ids in texts))

    source_width = sample(sources, _MIN_PAIRS).ids.shape[1]
    target_width = sample(targets, _MIN_PAIRS).ids.shape[1]
    pair_count = min(max(_MAX_WORK // (source_width * target_width), _MIN_PAIRS), _MAX_PAIRS)
    pairs = sample(sources, pair_count), sample(targets, pair_count)
    guide = guessing.learn(*pairs, source_numbers=source_numbers[sampled_rows(pair_count)])
    return guide, guessing.guessed_share(guide, *pairs)
