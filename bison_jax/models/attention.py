"""Multi-head attention is split in two steps here, so that keys and values can be cached.

layers.py explains the letters of the axes.
"""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.models import fused, layers, products
from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import NO_PAST, Dense, LayerCache, Past, TransformerConfig

# It is finite, so that a filler row with nothing to attend to gives no NaN.
MASKED_SCORE = -1e30


class Attention(nn.Module):
    """First `entries` computes the keys and values, and then a call attends to them.

    Both take `angles` in a model with rotary positions.
    """

    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        self.query = Dense(config, config.width)
        self.key = Dense(config, config.width)
        self.value = Dense(config, config.width)
        self.output = Dense(config, config.width)
        self.dropout = Dropout(config.attention_dropout)

    def entries(
        self, context: Float[Array, "B L H"], past: Past = NO_PAST, angles: Array | None = None
    ) -> LayerCache:
        """Returns the keys and values of `context`, together with those of this layer's past."""
        keys = _rotate(self._split_heads(self.key(context)), angles)
        values = self._split_heads(self.value(context))
        if past.cache is None:
            return LayerCache(keys, values)
        (cache,) = past.cache
        return LayerCache(
            keys=_write_entries(cache.keys, keys, past.offsets),
            values=_write_entries(cache.values, values, past.offsets),
        )

    def __call__(
        self,
        x: Float[Array, "B K H"],
        entries: LayerCache,
        mask: Bool[Array, "B #K E"],
        angles: Array | None = None,
    ) -> Float[Array, "B K H"]:
        """Lets the tokens `x` attend to the entries that `mask` shows them."""
        config = self.config
        queries = _rotate(self._split_heads(self.query(x)), angles)
        queries /= math.sqrt(config.head_width)
        if self._can_fuse(queries, entries.keys, mask):
            attended = fused.attend(
                config.fused_attention, queries, entries.keys, entries.values, mask
            )
        else:
            scores = products.attention_scores(config.dtype, queries, entries.keys)
            weights = layers.row_softmax(scores + jnp.where(mask[:, None], 0, MASKED_SCORE))
            self.sow("intermediates", "weights", weights)  # They are kept only if a caller asks.
            weights = self.dropout(weights)
            attended = layers.product(config, "bhqk,bhkd->bhqd", weights, entries.values)
        merged_heads = attended.swapaxes(1, 2).reshape(x.shape)
        return self.output(merged_heads)

    def _can_fuse(self, queries: Array, keys: Array, mask: Array) -> bool:
        """Returns whether fused attention can do this call, and is worth it."""
        config = self.config
        if config.fused_attention is None or queries.shape[2] < fused.MIN_QUERIES:
            return False
        # Fused attention has no dropout, and does not give out its weights.
        uses_dropout = self.has_rng("dropout") and config.attention_dropout > 0
        if uses_dropout or self.is_mutable_collection("intermediates"):
            return False
        return fused.works(
            config.fused_attention, config.dtype, queries.shape, keys.shape, mask.shape
        )

    def _split_heads(self, x: Float[Array, "B L H"]) -> Float[Array, "B heads L H/heads"]:
        rows, length = x.shape[:2]
        return x.reshape(rows, length, self.config.heads, -1).swapaxes(1, 2)


def _write_entries(cached: Array, new: Array, offsets: Array | None) -> Array:
    """Writes new keys or values into a cache at each row's offset, or else appends them."""
    if offsets is None:
        return jnp.concatenate([cached, new], axis=2)
    write_row = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1)
    return jax.vmap(write_row)(cached, new, offsets)


def _rotate(
    x: Float[Array, "B heads L H/heads"], angles: Float[Array, "B L H/heads/2"] | None
) -> Array:
    """Applies rotary positions. The i-th angle turns the i-th numbers of a head's two halves."""
    if angles is None:
        return x
    cos = jnp.cos(angles)[:, None]
    sin = jnp.sin(angles)[:, None]
    first_half, second_half = jnp.split(x, 2, axis=-1)
    rotated = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
