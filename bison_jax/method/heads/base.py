"""These are the base classes of the heads."""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.hints.tracks import Tracks
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models.layers import Params, TransformerConfig

# What the heads compute once from the source's states: arrays [B, ...], by the head's name.
SourceFeatures = dict[str, Any]
SOURCE_STATES = "source_states"  # Under this name a head keeps the states themselves.


class Bonuses(NamedTuple):
    """An outer head gives the pointer these, to add to its scores and log-probabilities."""

    positions: Float[Array, "B K S"]
    last_tokens: Float[Array, "B K F"]  # for the last F tokens of the vocabulary
    closing: Float[Array, "B K 1"]
    closing_token: int


class HeadInput(NamedTuple):
    """A head is given this much of one pass."""

    config: TransformerConfig
    sources: Padded[Array]  # without their forms
    source_forms: Int[Array, "B S"]
    source_features: SourceFeatures
    states: Float[Array, "B K H"]  # of the slots that are read
    tracks: Tracks  # of the same slots
    bonuses: Bonuses | None = None
    # Each token's logit in the vocabulary head gains the product of this with its embedding.
    favoured: Float[Array, "B K W"] | None = None


@dataclass(frozen=True)
class Head(abc.ABC):
    """A head may read the source once, in `prefill`. It reads the slots in `predict` and `loss`."""

    @classmethod
    @abc.abstractmethod
    def for_codec(cls, codec: Codec, inner: Any) -> "Head":
        """Wraps or replaces `inner`, or returns it if the codec's settings do not ask for that."""

    def init(self, config: TransformerConfig, key: Array) -> Params:
        """Returns the weights that the head adds, under the names that they are saved by."""
        return {}

    def size(self, config: TransformerConfig) -> int:
        """Returns how many of the table's tokens get a logit, which is most of the head's work."""
        return config.vocab_size

    def source_states_needed(self, width: int) -> int:
        """Returns how many of the source's first tokens `prefill` needs the states of.

        The encoder's last layer skips the others.
        """
        return 0

    def prefill(
        self, config: TransformerConfig, params: Params, states: Float[Array, "B needed H"]
    ) -> SourceFeatures:
        """Computes from the source's states what all later passes share."""
        return {}

    @abc.abstractmethod
    def predict(self, params: Params, inputs: HeadInput) -> Prediction: ...

    @abc.abstractmethod
    def loss(
        self,
        params: Params,
        inputs: HeadInput,
        targets: Padded[Array],
        carries_loss: Bool[Array, "B T"],
    ) -> Loss:
        """Returns the summed loss. A token that the head has no way to write carries none."""

    def copy_scores(self, params: Params, inputs: HeadInput) -> Float[Array, "B K S"] | None:
        """Returns each source position's part in its token's logit, if the head copies."""
        return None


@dataclass(frozen=True)
class Wrapper(Head):
    """A wrapper does what the head inside it does, so a subclass overrides only what it changes."""

    inner: Head

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return self.inner.init(config, key)

    def size(self, config: TransformerConfig) -> int:
        return self.inner.size(config)

    def source_states_needed(self, width: int) -> int:
        return self.inner.source_states_needed(width)

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> SourceFeatures:
        return self.inner.prefill(config, params, states)

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        return self.inner.predict(params, inputs)

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        return self.inner.loss(params, inputs, targets, carries_loss)

    def copy_scores(self, params: Params, inputs: HeadInput) -> Array | None:
        return self.inner.copy_scores(params, inputs)
