"""This is the base class of the hints."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array
from jaxtyping import Float, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.models.layers import Params, TransformerConfig

Track = Any  # a tree of arrays: what a hint knows at a slot, from the tokens before it


class SourceWithStates(NamedTuple):
    """A hint for placeholders can read this much of the sources."""

    codes: Padded[Array]
    # The encoder's final states, where the layout encodes the source first and there is a pointer.
    states: Float[Array, "B S H"] | None


@dataclass(frozen=True)
class Hint(abc.ABC):
    """A hint overrides those of the `for_...` methods whose tokens it has something to add to.

    If it depends on the tokens before a slot, it also keeps a track, by `start` and `after`.
    """

    name: ClassVar[str]  # Its weights are `params[name]`, and are saved under that name.

    @classmethod
    @abc.abstractmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        """Returns the hint, or None if a model with this codec and its settings needs none."""

    @abc.abstractmethod
    def init(self, config: TransformerConfig, key: Array) -> Params:
        """Returns the hint's initial weights."""

    def for_tokens(
        self, config: TransformerConfig, params: Params, codes: Int[Array, "B L"]
    ) -> Float[Array, "B L W"] | None:
        """Returns what to add to every token of a pass."""
        return None

    def for_source(
        self, config: TransformerConfig, params: Params, sources: Padded[Array]
    ) -> Float[Array, "B S W"] | None:
        """Returns what to add to the source's tokens."""
        return None

    def for_placeholders(
        self, config: TransformerConfig, params: Params, source: SourceWithStates, track: Track
    ) -> Float[Array, "B O W"] | None:
        """Returns what to add to the open slots, given their track [B, O].

        It is not added to a slot that holds a token.
        """
        return None

    def start(self, source: Padded[Array]) -> Track:
        """Returns the track of one example's first slot."""
        return ()

    def after(self, track: Track, token: Int[Array, ""], source: Padded[Array]) -> Track:
        """Returns the next slot's track, given a slot's track and its token or placeholder."""
        return track


def embedding_width(config: TransformerConfig) -> int:
    """Returns the width W of the embeddings, which a hint must have too."""
    return config.embedding_width or config.width
