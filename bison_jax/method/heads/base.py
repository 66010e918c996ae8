"""What a head has to supply."""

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

Kept = dict[str, Any]  # what the heads keep of the source: arrays [B, ...], by the head's name
SOURCE_STATES = "source_states"  # among them, if a head keeps the encoder's


class Reading(NamedTuple):
    """All that a head is given of one pass."""

    config: TransformerConfig
    sources: Padded[Array]  # without their forms
    source_forms: Int[Array, "B S"]
    kept: Kept
    states: Float[Array, "B K H"]  # of the slots that are read
    tracks: Tracks  # of the same slots


@dataclass(frozen=True)
class Head(abc.ABC):
    @classmethod
    @abc.abstractmethod
    def of(cls, codec: Codec, inner: Any) -> "Head":
        """Just `inner`, if a model with this codec and its settings has no use for this one."""

    def init(self, config: TransformerConfig, key: Array) -> Params:
        """The weights that it adds to the encoder's, under the names that they are saved by."""
        return {}

    def size(self, config: TransformerConfig) -> int:
        """How many of the table's tokens it has a logit for, which is most of its work."""
        return config.vocab_size

    def source_states_needed(self, width: int) -> int:
        """The last layer runs for only so many of the source's first tokens."""
        return 0

    def prefill(
        self, config: TransformerConfig, params: Params, states: Float[Array, "B needed H"]
    ) -> Kept:
        return {}

    @abc.abstractmethod
    def predict(self, params: Params, reading: Reading) -> Prediction: ...

    @abc.abstractmethod
    def loss(
        self,
        params: Params,
        reading: Reading,
        targets: Padded[Array],
        carries_loss: Bool[Array, "B T"],
    ) -> Loss:
        """A token that it has no way to write carries none."""

    def copy_scores(self, params: Params, reading: Reading) -> Float[Array, "B K S"] | None:
        """If it copies, each source position's part in the logit of the token that it holds."""
        return None


@dataclass(frozen=True)
class Wrapper(Head):
    """Does what the head inside it does, so that a subclass overrides only what it changes."""

    inner: Head

    def init(self, config: TransformerConfig, key: Array) -> Params:
        return self.inner.init(config, key)

    def size(self, config: TransformerConfig) -> int:
        return self.inner.size(config)

    def source_states_needed(self, width: int) -> int:
        return self.inner.source_states_needed(width)

    def prefill(self, config: TransformerConfig, params: Params, states: Array) -> Kept:
        return self.inner.prefill(config, params, states)

    def predict(self, params: Params, reading: Reading) -> Prediction:
        return self.inner.predict(params, reading)

    def loss(
        self, params: Params, reading: Reading, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        return self.inner.loss(params, reading, targets, carries_loss)

    def copy_scores(self, params: Params, reading: Reading) -> Array | None:
        return self.inner.copy_scores(params, reading)
