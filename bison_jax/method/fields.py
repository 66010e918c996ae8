"""Embeddings that tell a source token its field, and where else it stands. Not in the paper.

A field is `label [SEP] text`. An encoder can learn to match words itself, but not from few rows.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.models.layers import Params, Tokens, TransformerConfig
from bison_jax.runtime.shapes import Bool

_RUNS = 3  # A match is told for one token, for two in a row, and so on.
_GAIN = 8  # Adam moves all weights alike, and these have further to go than pretrained ones.


@dataclass(frozen=True)
class Fields:
    labels: tuple[int, ...]  # the token before the [SEP], for each kind of field
    separator: int

    def init_params(self, config: TransformerConfig, key: Array) -> Params:
        shape = (len(self.labels) * (1 + _RUNS) + 1, config.embedding_width or config.width)
        return {"embedding": 0.01 / _GAIN * jax.random.normal(key, shape)}

    def shown(self, params: Params, sources: Padded[Array], tokens: Tokens) -> Tokens:
        """The source comes first in `tokens`."""
        signs = jax.vmap(self.signs)(sources).astype(jnp.float32)
        hints = jnp.matmul(signs, _GAIN * params["fields"]["embedding"], precision="highest")
        return tokens.with_hints(hints, start=0)

    def signs(self, source: Padded[Array]) -> Bool[Array, "S signs"]:
        """A token's kind of field; whether that is the last field; and for each length of run, the
        kinds of the other fields that hold a run which it is part of.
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
