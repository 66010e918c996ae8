"""This module holds the rule that keeps rare text out of the files that a model is saved with.

Beside its weights, a model has tables that are taken from the training rows, such as its phrases,
its spellings and the keys of its JSON. Anyone who has the files can read them. What comes with only
one or two sources may be a secret, like a password or a card number. So such a table takes only
what the rows of at least `MIN_SOURCES_TO_SAVE` distinct sources hold. Neither occurrences nor rows
are counted: a row may repeat a secret, be pasted many times, or have it in several references.

A table is learnt either from `one_per_source`, or from all rows with their `source_numbers`.

The rule does not cover the weights, which can learn any row by heart.
"""

import collections
import itertools
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

MIN_SOURCES_TO_SAVE = 3

Row = TypeVar("Row")
Item = TypeVar("Item", bound=Hashable)


def source_numbers(sources: Iterable[str]) -> np.ndarray:
    """Numbers the sources. Those that differ only in case or white space get the same number."""
    number_by_key: dict[str, int] = {}
    numbers = []
    for source in sources:
        folded = unicodedata.normalize("NFKC", source).casefold()
        key = "".join(folded.split())
        numbers.append(number_by_key.setdefault(key, len(number_by_key)))
    return np.array(numbers, np.int64)


def one_per_source(rows: Sequence[Row], numbers: np.ndarray) -> list[Row]:
    """Returns the first row of each source, so that to count rows is to count sources."""
    _, first_indices = np.unique(numbers, return_index=True)
    return [rows[index] for index in first_indices]


def safe_to_save(items_of: Callable[[int], Iterable[Item]], numbers: np.ndarray) -> set[Item]:
    """Returns the items that enough sources hold. `items_of` gives those of a row, by its index."""
    source_counts: collections.Counter[Item] = collections.Counter()
    by_source = np.argsort(numbers, kind="stable").tolist()
    for _, indices in itertools.groupby(by_source, key=numbers.item):
        held: set[Item] = set()
        for index in indices:
            held.update(items_of(index))
        source_counts.update(held)
    return {item for item, count in source_counts.items() if count >= MIN_SOURCES_TO_SAVE}
