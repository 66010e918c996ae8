"""Puts stray tokens into sources, so that a model of records learns to pass over what is no value.

Without them, it takes whatever it has not seen, such as a link, for the value of some field.
"""

from collections.abc import Sequence

import numpy as np

from bison_jax.text.codes import GLUED, form_of, token_of

_SHARE_OF_ROWS = 0.5
_ROWS_FOR_THE_POOL = 2000
# Where a source has little but its values, a strange word mostly is one, and strays do harm.
_MIN_PLACES = 10
_MIN_LENGTH_FOR_ROOM = 30
_ROOM = 12  # tokens


def pool_of(sources: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Returns codes to draw from. Each is there as often as the square root of its count."""
    rows = range(0, len(sources), 1 + len(sources) // _ROWS_FOR_THE_POOL)
    inner_codes = np.array([code for row in rows for code in sources[row][1:-1]], np.int32)
    codes, counts = np.unique(inner_codes, return_counts=True)
    return np.repeat(codes, np.sqrt(counts).astype(int))


def with_room(lengths: np.ndarray) -> np.ndarray:
    """Returns the lengths to pad sources to. A short one seldom gets strays, so it gains none."""
    return np.where(lengths >= _MIN_LENGTH_FOR_ROOM, lengths + _ROOM, lengths)


def with_stray_tokens(
    source: np.ndarray,
    target: np.ndarray,
    width: int,
    pool: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    """Returns the source, perhaps with a run of tokens that the target lacks.

    The run only takes the place of padding, up to `width`.
    """
    # It stands before a word, and never beside a token of a value, whose edges it would blur.
    target_tokens = token_of(target[:-1])
    is_wanted = np.isin(token_of(source), target_tokens)
    is_place = ~is_wanted[:-1] & ~is_wanted[1:] & (form_of(source[1:]) < GLUED)
    place_count = is_place.sum()
    room = min(width - len(source), place_count // 2)
    if random.random() >= _SHARE_OF_ROWS or place_count < _MIN_PLACES or room < 1 or not len(pool):
        return source
    place = 1 + random.choice(np.flatnonzero(is_place))
    run = random.choice(pool, 1 + random.integers(room))
    return np.insert(source, place, run[~np.isin(token_of(run), target_tokens)])
