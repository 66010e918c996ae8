"""What the baselines share: each token is predicted from those before it.

Training and generation run the same function on a cache of the source, so they cannot drift apart.
"""

import abc
from dataclasses import dataclass
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Batch, Padded
from bison_jax.decoding.scheduler import Answer
from bison_jax.kinds.base import Network
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.layouts.cached import Memory, RowCache
from bison_jax.method.loss import Hiding, Keys, Loss
from bison_jax.method.sequence import Query
from bison_jax.models.layers import Cache, Params, Past, Tokens, TransformerConfig, linear
from bison_jax.models.transformer import Stack
from bison_jax.runtime.shapes import Int


@dataclass(frozen=True)
class Causal(Network):
    """The parameters of the decoder stand under "decoder"."""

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

    def parts_met(self) -> tuple[list[str], list[str]]:
        return [part for part in self.shapes if part != "decoder"] or ["decoder"], ["decoder"]

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, **hiding: Unpack[Hiding]
    ) -> Loss:
        sources, (target_ids, lengths) = batch.sources, batch.targets
        source_key, key = (None, None) if keys.dropout is None else jax.random.split(keys.dropout)
        cache = self.source_cache(params, sources, source_key)
        states, _ = self.states(params, sources, target_ids, cache=cache, dropout_key=key)
        in_target = jnp.arange(target_ids.shape[1]) < lengths[:, None]
        head = {"words": params["decoder"]["words"]}
        total = cross_entropy(self.logits, head, states, target_ids, in_target)
        return Loss(total, in_target.sum())

    def answer(self, params: Params, sources: Padded, query: Query, cache: Memory) -> Answer:
        """A template's tokens pass through the cache one by one, and give no answer."""
        assert cache
        layers, slot = cache.layers, cache.filled
        states, layers = self.states(params, sources, query.slot_ids, cache=layers, slot=slot)
        logits, is_ready = self.logits(params["decoder"], states), query.read[:, 0] <= slot
        return Answer(logits, is_ready, RowCache(layers, slot + 1))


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
