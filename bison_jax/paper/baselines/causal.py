"""What the baselines share: each token is predicted from those before it.

Training and generation run the same function on a cache of the source, so they cannot drift apart.
"""

import abc
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.network import Network
from bison_jax.method.passes import Keys, Loss, Memory, Pass, Prediction, Query
from bison_jax.models.layers import Cache, Params, Past, Tokens, TransformerConfig, linear
from bison_jax.paper.baselines.transformer import Stack
from bison_jax.settings import Settings


@dataclass(frozen=True)
class Causal(Network):
    """The parameters of the decoder stand under "decoder"."""

    @classmethod
    def effective_settings(cls, settings: Settings) -> Settings:
        plain = replace(settings, layout="full", exact_text=False)
        return replace(plain, pointer=False, vocabulary="all", decisions=None)

    @abc.abstractmethod
    def source_cache(self, params: Params, sources: Padded, key: Array | None = None) -> Cache: ...

    @abc.abstractmethod
    def states(
        self,
        params: Params,
        sources: Padded[Array],
        slot_ids: Int[Array, "B T"],
        *,
        cache: Cache,
        slot: Int[Array, "B"] | None = None,  # the one to predict; None is all of them
        dropout_key: Array | None = None,
    ) -> tuple[Array, Cache]:
        """A slot is fed the token before it, and the first the one that closes the source."""

    def logits(self, head: Params, states: Array) -> Array:
        return linear(self.config, states, head["words"]["embedding"])

    def slot_tokens(self, slot_count: float, target_length: float) -> float:
        return target_length

    def parts_met(self) -> tuple[list[str], list[str]]:
        return [part for part in self.shapes if part != "decoder"] or ["decoder"], ["decoder"]

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, placeholders: PlaceholdersConfig
    ) -> Loss:
        sources, (target_ids, lengths) = batch.sources, batch.targets
        source_key, key = (None, None) if keys.dropout is None else jax.random.split(keys.dropout)
        cache = self.source_cache(params, sources, source_key)
        states, _ = self.states(params, sources, target_ids, cache=cache, dropout_key=key)
        in_target = jnp.arange(target_ids.shape[1]) < lengths[:, None]
        head = {"words": params["decoder"]["words"]}
        total = cross_entropy(self.logits, head, states, target_ids, in_target)
        return Loss(total, in_target.sum())

    def slot_entries(self, slot_count: int, read_count: int) -> int:
        return slot_count

    def prefill(self, params: Params, sources: Padded[Array]) -> Memory:
        return Memory(self.source_cache(params, sources), jnp.zeros_like(sources.lengths))

    def run_pass(
        self, params: Params, sources: Padded[Array], query: Query, memory: Memory | None
    ) -> Pass:
        """A template's tokens go through the cache one by one, each in a pass that is not ready."""
        assert memory
        layers, slot = memory.layers, memory.filled
        states, layers = self.states(params, sources, query.slot_ids, cache=layers, slot=slot)
        prediction = Prediction.of_all_tokens(self.logits(params["decoder"], states))
        return Pass(prediction, query.read[:, 0] <= slot, Memory(layers, slot + 1))


def fed_tokens(sources: Padded[Array], slot_ids: Array, slots: Int[Array, "B K"]) -> Array:
    closing = jnp.take_along_axis(sources.ids, sources.lengths[:, None] - 1, axis=1)
    return jnp.take_along_axis(jnp.hstack([closing, slot_ids]), slots, axis=1, mode="clip")


@dataclass(frozen=True)
class CausalTransformer(Causal):
    @property
    @abc.abstractmethod
    def decoder(self) -> Stack: ...

    @property
    def cache_config(self) -> TransformerConfig:
        return self.decoder.config

    def states(
        self,
        params: Params,
        sources: Padded[Array],
        slot_ids: Int[Array, "B T"],
        *,
        cache: Cache,
        slot: Int[Array, "B"] | None = None,
        dropout_key: Array | None = None,
    ) -> tuple[Array, Cache]:
        width, closing = sources.ids.shape[1], sources.lengths[:, None] - 1
        slots = jnp.indices(slot_ids.shape)[1] if slot is None else slot[:, None]
        entries = jnp.arange(width + slot_ids.shape[1])
        positions, mask = slots, (entries >= width) & (entries <= width + slots[:, :, None])
        if not self.decoder.has_encoder:  # Then the source stands before the slots.
            positions, mask = closing + slots, mask | (entries < closing[:, None])
        tokens = Tokens(
            # The clip is for filler and idle rows.
            ids=fed_tokens(sources, slot_ids, slots),
            positions=jnp.clip(positions, 0, self.config.positions - 1),
            segments=jnp.zeros_like(slots),
            mask=mask,
        )
        past = Past(cache, offsets=None if slot is None else width + slot)
        source_mask = entries <= closing[:, None]
        return self.decoder.run(params["decoder"], tokens, past, source_mask, key=dropout_key)
