"""What a hint has to supply. It overrides what it needs, for the source or for the placeholders."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array
from jaxtyping import Float, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.models.layers import Params, TransformerConfig

Track = Any  # a tree of arrays: what a hint knows at a slot, from the tokens before it


class Source(NamedTuple):
    codes: Padded[Array]
    states: Float[Array, "B S H"] | None  # the encoder's last, in one stream with a pointer


@dataclass(frozen=True)
class Hint(abc.ABC):
    name: ClassVar[str]  # Its weights are `params[name]`, and are saved under that name.

    @classmethod
    @abc.abstractmethod
    def of(cls, codec: Codec) -> Self | None:
        """None if a model with this codec and its settings has no use for it."""

    @abc.abstractmethod
    def init(self, config: TransformerConfig, key: Array) -> Params: ...

    def for_tokens(
        self, config: TransformerConfig, params: Params, codes: Int[Array, "B L"]
    ) -> Float[Array, "B L W"] | None:
        """For all of a sequence."""
        return None

    def for_source(
        self, config: TransformerConfig, params: Params, sources: Padded[Array]
    ) -> Float[Array, "B S W"] | None:
        return None

    def for_placeholders(
        self, config: TransformerConfig, params: Params, source: Source, track: Track
    ) -> Float[Array, "B O W"] | None:
        """From the track [B, O] of some slots. One that holds a token gets no hint."""
        return None

    def start(self, source: Padded[Array]) -> Track:
        """Of one example's first slot."""
        return ()

    def after(self, track: Track, token: Int[Array, ""], source: Padded[Array]) -> Track:
        """Of the slot after one that has this track and holds this token, or the placeholder."""
        return track
