"""Training and generation for a model that predicts each token from those before it.

Both run the same function on a cache of the source, so that they cannot drift apart.
"""

import abc
import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from bison_jax.baselines.transformer import Stack
from bison_jax.config import Config
from bison_jax.data.batches import Batch
from bison_jax.decoding import layouts
from bison_jax.decoding.layouts import Sources
from bison_jax.decoding.loop import View
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.models.layers import Cache, Params, TransformerConfig, empty_cache
from bison_jax.text.tokenizer import SpecialTokens


@dataclass(frozen=True)
class Causal(abc.ABC):
    """The parameters of the decoder stand under "decoder"."""

    config: TransformerConfig

    @property
    @abc.abstractmethod
    def decoder(self) -> Stack: ...

    @abc.abstractmethod
    def source_cache(
        self, params: Params, ids: jax.Array, lengths: jax.Array, key: jax.Array | None = None
    ) -> Cache: ...

    def states(
        self,
        params: Params,
        cache: Cache,
        source_width: int,
        source_lengths: jax.Array,  # [B]
        previous: jax.Array,  # [B, K], the token before each slot
        start: jax.Array | None = None,  # [B], the first of those slots; None is all of them
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        count = previous.shape[1]
        slots = jnp.arange(count) + (0 * source_lengths if start is None else start)[:, None]
        entries = jnp.arange(cache[0].keys.shape[2] + (count if start is None else 0))
        in_past = (entries >= source_width) & (entries <= source_width + slots[:, :, None])
        if self.decoder.has_encoder:
            positions, masks = slots, (in_past, entries < source_lengths[:, None, None])
        else:
            # The token that closes the source is the first one fed in, so its entry is not needed.
            before = source_lengths[:, None] - 1
            positions, masks = before + slots, (in_past | (entries < before[:, None]), in_past)
        positions = jnp.clip(positions, 0, self.config.positions - 1)  # for filler and idle rows
        offsets = None if start is None else source_width + start
        return run(
            self.decoder, params["decoder"], key, previous, positions, *masks, cache, offsets
        )

    def logits(self, head: Params, states: jax.Array) -> jax.Array:
        return jnp.asarray(self.decoder.apply({"params": head}, states, method=Stack.logits))

    def loss(
        self,
        params: Params,
        batch: Batch,
        placeholder_key: jax.Array,
        dropout_key: jax.Array | None,
        *,
        special: SpecialTokens,
        config: Config,
    ) -> tuple[jax.Array, jax.Array]:
        keys = (None, None) if dropout_key is None else jax.random.split(dropout_key)
        cache = self.source_cache(params, batch.source_ids, batch.source_lengths, keys[0])
        previous = jnp.roll(batch.target_ids, 1, axis=1).at[:, 0].set(special.sep)
        width = batch.source_ids.shape[1]
        states, _ = self.states(params, cache, width, batch.source_lengths, previous, key=keys[1])
        in_target = jnp.arange(previous.shape[1]) < batch.target_lengths[:, None]
        total = cross_entropy(
            self.logits,
            {"words": params["decoder"]["words"]},
            states.reshape(previous.size, -1),
            batch.target_ids.ravel(),
            in_target.ravel(),
        )
        return total, in_target.sum()

    def layout(self, slot_count: int, block_size: int | None) -> "CausalLayout":
        return CausalLayout(self, slot_count)


@dataclass(frozen=True)
class CausalLayout:
    """For the one loop, a causal model has blocks of one slot."""

    network: Causal
    slot_count: int
    block_size: ClassVar = 1
    bucket_widths: ClassVar = layouts.CACHED_BUCKETS
    is_causal: ClassVar = True

    def default_rows(self, examples: int, on_cpu: bool) -> int:
        return layouts.cached_rows(examples, on_cpu)

    def empty_cache(self, rows: int, source_width: int) -> Cache:
        return empty_cache(self.network.decoder.config, rows, source_width + self.slot_count)

    def logits(
        self, params: Params, sources: Sources, view: View, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        network, lengths = self.network, sources.lengths[view.examples]
        source_cache = functools.partial(network.source_cache, params)
        cache = layouts.with_new_sources(source_cache, sources, view, cache)
        states, cache = network.states(
            params, cache, sources.ids.shape[1], lengths, view.previous[:, None], view.start
        )
        return network.logits(params["decoder"], states), cache


def run(
    stack: Stack, params: Params, key: jax.Array | None, *inputs: object
) -> tuple[jax.Array, Cache]:
    """Dropout is on when it has a key."""
    states, cache = stack.apply(
        {"params": params}, *inputs, rngs={} if key is None else {"dropout": key}
    )
    return states, cache  # type: ignore[return-value]


def source_inputs(ids: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Positions [B, S], and the mask [B, 1, S] that hides the padding."""
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    return positions, (positions < lengths[:, None])[:, None]
