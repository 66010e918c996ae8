"""A recurrent encoder-decoder with attention, from random weights. Not in the paper.

A bidirectional GRU reads the source. The decoder attends with its new state, and is fed its last
output beside the last token (Luong et al., 2015). Width and vocabulary are the backbone's.

The cache has the source's keys and states, and then one entry: the decoder's state and output.
"""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from etils import epath
from jax import Array
from jaxtyping import Float, Int

from bison_jax.config import ModelConfig, check_value
from bison_jax.data.batches import Padded
from bison_jax.method.passes import Query
from bison_jax.method.sequence import source_tokens
from bison_jax.models import backbone
from bison_jax.models.dropout import dropped
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, LayerCache, Params, TransformerConfig, linear
from bison_jax.paper.baselines import recurrent
from bison_jax.paper.baselines.causal import Causal, fed_tokens

Carry = tuple[Array, Array]  # the decoder's state and output, each [B, H]


@dataclass(frozen=True)
class Recurrent(Causal):
    layers: int  # of the encoder
    scoring: str  # model.attention
    is_pretrained = False
    attends_to_source = True

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description, saved = backbone.read_description(folder), backbone.read_config(folder)
        layers = saved.get("layers", model.layers or 1)
        scoring = saved.get("scoring", model.attention)
        check_value("model.attention", scoring, name=f"scoring in {folder / 'config.json'}")
        return cls(backbone.encoder_config(description), layers, scoring, description=description)

    def saved_description(self) -> Description:
        own = {"layers": self.layers, "scoring": self.scoring}
        return {"model_type": "bison_jax_baseline", **own, "backbone": self.description}

    def init_params(self, key: Array) -> Params:
        width, keys = self.config.width, iter(jax.random.split(key, 8 + 2 * self.layers))

        def matrix(rows: int, columns: int = width) -> Array:
            return recurrent.random_matrix(next(keys), rows, columns)

        halves = {"forward": width // 2, "backward": width - width // 2}
        encoder = {
            f"layer_{number}": {
                way: recurrent.gru_params(next(keys), width, size) for way, size in halves.items()
            }
            for number in range(self.layers)
        }
        layer = {
            "gru": recurrent.gru_params(next(keys), 2 * width, width),
            "start": matrix(width),
            "key": matrix(width),
            "output": matrix(width, 2 * width),
        }
        if self.scoring == "additive":
            layer |= {"query": matrix(width), "score": matrix(1)[0]}
        words = {"embedding": matrix(self.config.vocab_size)}
        return {"encoder": encoder, "decoder": {"words": words, "layer_0": layer}}

    @property
    def cache_config(self) -> TransformerConfig:
        return replace(self.config, layers=1, heads=1, dtype="float32")

    def slot_entries(self, slot_count: int, read_count: int) -> int:
        return 1

    def source_cache(self, params: Params, sources: Padded, key: Array | None = None) -> Cache:
        x, is_real = self._embedded(params, sources.ids), source_tokens(sources).mask[:, 0]
        for number in range(self.layers):
            x = self._dropped(x, key, number)
            x = recurrent.both_ways(self.config, params["encoder"][f"layer_{number}"], x, is_real)
        keys = linear(self.config, x, params["decoder"]["layer_0"]["key"])
        return (LayerCache(keys[:, None], x[:, None]),)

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
        if slot is None:
            outputs, _ = self._all_steps(params, sources, slot_ids, cache, dropout_key)
            return self._dropped(outputs, dropout_key, 1), cache
        (keys, values), is_first = cache[0], slot[:, None] == 0
        state, output = self._start(params, sources, cache)
        carry = (
            jnp.where(is_first, state, keys[:, 0, -1]),
            jnp.where(is_first, output, values[:, 0, -1]),
        )
        fed = self._embedded(params, fed_tokens(sources, slot_ids, slot[:, None])[:, 0])
        (state, output), _ = self._step(params, sources, cache, carry, fed)
        kept = LayerCache(keys.at[:, 0, -1].set(state), values.at[:, 0, -1].set(output))
        return output[:, None], (kept,)

    def source_weights(
        self, params: Params, sources: Padded[Array], query: Query, tokens: Array
    ) -> Array:
        cache = self.source_cache(params, sources)
        _, weights = self._all_steps(params, sources, query.slot_ids, cache)
        return jnp.take_along_axis(weights, query.read[:, :, None], axis=1)[:, 0]

    def _all_steps(
        self,
        params: Params,
        sources: Padded,
        slot_ids: Array,
        cache: Cache,
        key: Array | None = None,
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T S"]]:
        def step(carry: Carry, fed: Array) -> tuple[Carry, tuple[Array, Array]]:
            carry, weights = self._step(params, sources, cache, carry, fed)
            return carry, (carry[1], weights)

        ids = fed_tokens(sources, slot_ids, jnp.indices(slot_ids.shape)[1])
        fed = self._dropped(self._embedded(params, ids), key, 0).swapaxes(0, 1)
        outputs, weights = jax.lax.scan(step, self._start(params, sources, cache), fed)[1]
        return outputs.swapaxes(0, 1), weights.swapaxes(0, 1)

    def _start(self, params: Params, sources: Padded[Array], cache: Cache) -> Carry:
        """From where each direction ends its reading."""
        states, half = cache[0].values[:, 0], self.config.width // 2
        last = states[jnp.arange(len(states)), sources.lengths - 1]
        ends = jnp.hstack([last[:, :half], states[:, 0, half:]])
        state = jnp.tanh(linear(self.config, ends, params["decoder"]["layer_0"]["start"]))
        return state, jnp.zeros_like(state)

    def _step(
        self, params: Params, sources: Padded[Array], cache: Cache, carry: Carry, fed: Array
    ) -> tuple[Carry, Float[Array, "B S"]]:
        config, own, (state, output) = self.config, params["decoder"]["layer_0"], carry
        keys, values = (x[:, 0, : sources.ids.shape[1]] for x in cache[0])
        projected = linear(config, jnp.hstack([fed, output]), own["gru"]["input"])
        state = recurrent.gru(config, own["gru"], state, projected)
        weights = recurrent.attention(config, own, state, keys, source_tokens(sources).mask[:, 0])
        context = (weights[:, :, None] * values).sum(axis=1)
        output = jnp.tanh(linear(config, jnp.hstack([state, context]), own["output"]))
        return (state, output), weights

    def _embedded(self, params: Params, ids: Array) -> Array:
        table = jnp.asarray(params["decoder"]["words"]["embedding"])
        return table[ids] * self.config.width**0.5

    def _dropped(self, x: Array, key: Array | None, number: int) -> Array:
        return (
            x if key is None else dropped(x, self.config.dropout, jax.random.fold_in(key, number))
        )
