"""What a layout adds where the keys and values of finished slots can be kept."""

import abc
from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method.passes import Memory, Query
from bison_jax.method.sequence import View


class CachedStep(NamedTuple):
    view: View  # of some slots that are taken as finished, and then of the open ones
    first: Int[Array, "B"]  # The entries before this slot are final. It may be negative.
    open: Int[Array, "B O"]
    is_ready: Bool[Array, "B"]  # false where the pass only brings the row's memory up to date
    filled: Int[Array, "B"]  # the memory's, after the pass


class Cached(abc.ABC):
    @abc.abstractmethod
    def slot_entries(self, slot_count: int, read_count: int) -> int:
        """The room that a cache needs beside the source, for queries that read so many slots."""

    @abc.abstractmethod
    def step(self, sources: Padded[Array], query: Query, memory: Memory) -> CachedStep:
        """The next pass, which runs only a few slots."""
