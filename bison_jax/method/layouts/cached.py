"""What a layout adds where the keys and values of finished slots can be kept."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method.cursor import Cursor
from bison_jax.method.sequence import Query
from bison_jax.models.layers import Cache
from bison_jax.runtime.shapes import Bool, Float, Int


class RowCache(NamedTuple):
    layers: Cache  # S entries for the source, then those of the slots
    filled: Int[Array, "B"]  # how many slots have entries; the last may be of wrong guesses
    # With a pointer: its keys for the source, and the cursors [B, slots].
    pointer_keys: Float[Array, "B S H"] | None = None
    cursors: Cursor | None = None


Memory = RowCache | None  # what a model keeps between the steps of generation


class Window(NamedTuple):
    """The slots that one pass runs: first some that are taken as finished, then the open ones."""

    first: Int[Array, "B"]  # The entries before it are final. It may be negative.
    finished: Int[Array, "B F"]
    open: Int[Array, "B O"]


class CachedStep(NamedTuple):
    states: Float[Array, "B K H"]
    is_answer: Bool[Array, "B"]  # false where the pass only brought the row's cache up to date
    cache: RowCache


Encode = Callable[..., tuple[Array, Cache]]  # `masked_lm.encode`, with its config and parameters


class Cached(abc.ABC):
    @abc.abstractmethod
    def slot_entries(self, slot_count: int, drafts: int) -> int:
        """The room that a cache needs beside the source."""

    @abc.abstractmethod
    def window(self, query: Query, cache: RowCache) -> Window:
        """Of the next pass."""

    @abc.abstractmethod
    def step(self, encode: Encode, sources: Padded, query: Query, cache: RowCache) -> CachedStep:
        """One pass over a few slots. A row without an answer is asked again."""
