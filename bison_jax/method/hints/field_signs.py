"""Embeddings that tell a source token its field, and where else it stands. Not in the paper.

A field is `label [SEP] text`. An encoder can learn to match words itself, but not from few rows.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint
from bison_jax.models.layers import Params, TransformerConfig

_RUNS = 3  # A match is told for one token, for two in a row, and so on.
_GAIN = 8  # Adam moves all weights alike, and these have further to go than pretrained ones.


@dataclass(frozen=True)
class FieldSigns(Hint):
    labels: tuple[int, ...]  # the token before the [SEP], for each kind of field
    separator: int
    name = "fields"

    @classmethod
    def of(cls, codec: Codec) -> Self | None:
        return cls(codec.label_tokens, codec.special.sep) if codec.label_tokens else None

    def init(self, config: TransformerConfig, key: Array) -> Params:
        shape = (len(self.labels) * (1 + _RUNS) + 1, config.embedding_width or config.width)
        return {"embedding": 0.01 / _GAIN * jax.random.normal(key, shape)}

    def for_source(
        self, config: TransformerConfig, params: Params, sources: Padded[Array]
    ) -> Float[Array, "B S W"]:
        signs = jax.vmap(self.signs)(sources).astype(jnp.float32)
        return jnp.matmul(signs, _GAIN * params[self.name]["embedding"], precision="highest")

    def signs(self, source: Padded[Array]) -> Bool[Array, "S signs"]:
        """Three things about each token.

        The kind of its field. Whether that is the last field. And which kinds of other fields
        repeat it: by itself, as one of two tokens in a row, and as one of three.
        """
        ids, places = source.ids, jnp.arange(len(source.ids))
        opens = (jnp.roll(ids, -1) == self.separator) & (places < source.lengths - 2)
        start = jax.lax.cummax(jnp.where(opens, places, 0))  # of each token's field
        is_inside = (start > 0) & (places < source.lengths - 1)
        kinds = (ids[start, None] == jnp.array(self.labels)) & is_inside[:, None]
        signs = [kinds, (is_inside & (start == start.max()))[:, None]]

        is_text = is_inside & (places > start + 1)
        is_same = (ids[:, None] == ids) & (start[:, None] != start) & is_text[:, None] & is_text
        run_ends = is_same
        for length in range(1, _RUNS + 1):
            ends = (run_ends[:, :, None] & kinds).any(axis=1)
            signs.append(jnp.stack([jnp.roll(ends, -back, 0) for back in range(length)]).any(0))
            run_ends = is_same & jnp.roll(run_ends, (1, 1), (0, 1))
        return jnp.hstack(signs)
