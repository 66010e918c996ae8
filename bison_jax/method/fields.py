"""Embeddings that tell a source token its field, and where else it stands. Not in the paper.

A field is `label [SEP] text`. An encoder can learn to match words itself, but not from few rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.models.layers import Params, Tokens, TransformerConfig
from bison_jax.runtime.shapes import Bool, Float, Int

_RUNS = 3  # A match is told for one token, for two in a row, and so on.
_UNLIKE, _ALIKE = 0.2, 0.6  # cosines of embeddings
_REACH = 3  # neighbours on each side
_GAIN = 8  # Adam moves all weights alike, and these have further to go than pretrained ones.


@dataclass(frozen=True)
class Fields:
    labels: tuple[int, ...]  # the token before the [SEP], for each kind of field
    separator: int

    def init_params(self, config: TransformerConfig, key: Array) -> Params:
        shape = (len(self.labels) * (3 + _RUNS) + 1, config.embedding_width or config.width)
        return {"embedding": 0.01 / _GAIN * jax.random.normal(key, shape)}

    def shown(self, params: Params, sources: Padded[Array], tokens: Tokens) -> Tokens:
        """The source comes first in `tokens`."""
        words = jax.lax.stop_gradient(jnp.asarray(params["words"]["embedding"])[sources.ids])
        signs = jnp.dstack([jax.vmap(self.signs)(sources), jax.vmap(self.likeness)(sources, words)])
        hints = jnp.matmul(signs, _GAIN * params["fields"]["embedding"], precision="highest")
        return tokens.with_hints(hints, start=0)

    def signs(self, source: Padded[Array]) -> Bool[Array, "S signs"]:
        """A token's kind of field; whether that is the last field; and for each length of run, the
        kinds of the other fields that hold a run which it is part of.
        """
        start, kinds, _, is_apart = self._parts(source)
        signs = [kinds, (kinds.any(axis=1) & (start == start.max()))[:, None]]
        run_ends = is_same = (source.ids[:, None] == source.ids) & is_apart
        for length in range(1, _RUNS + 1):
            ends = (run_ends[:, :, None] & kinds).any(axis=1)
            signs.append(jnp.stack([jnp.roll(ends, -back, 0) for back in range(length)]).any(0))
            run_ends = is_same & jnp.roll(run_ends, (1, 1), (0, 1))
        return jnp.hstack(signs)

    def likeness(self, source: Padded[Array], words: Float[Array, "S H"]) -> Float[Array, "S _"]:
        """From 0 to 1, how like a token is to any in each kind of other field, by the words'
        embeddings; and the mean of that over its neighbours. So "exporter" finds "exporting".
        """
        start, kinds, is_text, is_apart = self._parts(source)
        words -= (words * is_text[:, None]).sum(axis=0) / jnp.maximum(is_text.sum(), 1)
        words /= jnp.linalg.norm(words, axis=1, keepdims=True) + 1e-6
        cosines = jnp.matmul(words, words.T, precision="highest") * is_apart
        best = (cosines[:, :, None] * kinds).max(axis=1)
        best = jnp.clip((best - _UNLIKE) / (_ALIKE - _UNLIKE), 0, 1)
        places = jnp.arange(len(start))
        is_near = (abs(places[:, None] - places) <= _REACH) & (start[:, None] == start) & is_text
        around = jnp.matmul(is_near / (2 * _REACH + 1), best, precision="highest")
        return jnp.hstack([best, around * is_text[:, None]])

    def _parts(self, source: Padded[Array]) -> "_Parts":
        ids, places = source.ids, jnp.arange(len(source.ids))
        opens = (jnp.roll(ids, -1) == self.separator) & (places < source.lengths - 2)
        start = jax.lax.cummax(jnp.where(opens, places, 0))
        is_inside = (start > 0) & (places < source.lengths - 1)
        kinds = (ids[start, None] == jnp.array(self.labels)) & is_inside[:, None]
        is_text = is_inside & (places > start + 1)
        return _Parts(start, kinds, is_text, (start[:, None] != start) & is_text[:, None] & is_text)


class _Parts(NamedTuple):
    start: Int[Array, "S"]  # of each token's field
    kinds: Bool[Array, "S kinds"]
    is_text: Bool[Array, "S"]  # not a label, a special token or padding
    is_apart: Bool[Array, "S S"]  # both are text, of different fields
