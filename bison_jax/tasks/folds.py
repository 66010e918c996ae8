"""A small file has too few rows to spare for dev, so its rows are held out in turn, in folds."""

from collections.abc import Sequence

from bison_jax.data.examples import Example
from bison_jax.tasks.splits import Splits, hash_of, likeness

MIN_PARTS = 4  # A fold holds out a quarter of the sources at most, however few folds are run.


def pooled(splits: Splits) -> Splits:
    """Returns all rows as training rows."""
    return {"train": [row for rows in splits.values() for row in rows]}


def fold_numbers(rows: Sequence[Example], fold_count: int) -> list[int]:
    """Returns the fold that holds each row out. A row of a number past the last is always taught.

    Sources that read alike share a fold, and the folds have equally many of them.
    """
    keys = [likeness(row.source) for row in rows]
    in_order = sorted(set(keys), key=hash_of)
    ranks = {key: rank for rank, key in enumerate(in_order)}
    return [ranks[key] % max(fold_count, MIN_PARTS) for key in keys]


def taught_share(fold_count: int) -> float:
    """Returns the share of the rows that a fold's model is trained on."""
    return 1 - 1 / max(fold_count, MIN_PARTS)
