"""A layout can keep a cache if the keys and values of its finished slots never change."""

import abc
from typing import NamedTuple

from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method.passes import DecodeCache, Query
from bison_jax.method.sequence import EncoderInput


class CachedStep(NamedTuple):
    """A layout plans each pass over a cache as one of these."""

    inputs: EncoderInput  # some slots that are taken as finished, and then the open ones
    # The slots before this one have their final tokens and entries. It may be negative.
    final_until: Int[Array, "B"]
    open_slots: Int[Array, "B O"]
    is_ready: Bool[Array, "B"]  # false where the pass only brings the row's cache up to date
    filled: Int[Array, "B"]  # how many slots have entries after the pass


class CachedLayout(abc.ABC):
    """A layout that can generate from a cache adds these methods."""

    @abc.abstractmethod
    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        """Returns how many entries a cache needs for the slots, beside those of the source."""

    @abc.abstractmethod
    def step(self, sources: Padded[Array], query: Query, cache: DecodeCache) -> CachedStep:
        """Plans the next pass, which runs only a few slots."""
