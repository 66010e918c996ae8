"""This baseline is a recurrent encoder-decoder with attention. It is not in the paper.

A bidirectional GRU reads the source. The decoder attends with its new state, and is fed its last
output beside the last token (Luong et al., 2015).

The cache has one layer and one head. Its first S entries hold the source's attention keys, and the
encoder's states as values. In generation one more entry follows, whose key is the decoder's state
and whose value is the decoder's output.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from etils import epath
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.config import ModelConfig, check_value
from bison_jax.data.batches import Padded
from bison_jax.method.passes import Query
from bison_jax.method.sequence import source_tokens
from bison_jax.models import backbone
from bison_jax.models.dropout import apply_dropout
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, LayerCache, Params, TransformerConfig, linear
from bison_jax.paper.baselines import recurrent
from bison_jax.paper.baselines.causal import BASELINE_MODEL_TYPE, Causal, all_slots, previous_tokens

_DEFAULT_LAYERS = 1
# The decoder's initialisation takes this many random keys, and each encoder layer's takes two.
_DECODER_INIT_KEYS = 8
# These are folded into the dropout key, so that the decoder's two uses of it draw differently.
_INPUT_DROPOUT_SITE = 0
_OUTPUT_DROPOUT_SITE = 1


class _DecoderCarry(NamedTuple):
    """Holds what one step of the decoder passes to the next."""

    state: Float[Array, "B H"]
    output: Float[Array, "B H"]


@dataclass(frozen=True)
class Recurrent(Causal):
    """Takes its width and its vocabulary from the backbone, and starts from random weights."""

    layers: int  # of the encoder
    scoring: str  # the value of model.attention
    is_pretrained = False
    attends_to_source = True

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description = backbone.read_description(folder)
        # A saved baseline records these two. A backbone's folder leaves them to the config.
        config_json = backbone.read_config_json(folder)
        layers = config_json.get("layers", model.layers or _DEFAULT_LAYERS)
        scoring = config_json.get("scoring", model.attention)
        check_value("model.attention", scoring, name=f"scoring in {folder / 'config.json'}")
        return cls(backbone.encoder_config(description), layers, scoring, description=description)

    def saved_description(self) -> Description:
        return {
            "model_type": BASELINE_MODEL_TYPE,
            "layers": self.layers,
            "scoring": self.scoring,
            "backbone": self.description,
        }

    def init_params(self, key: Array) -> Params:
        width = self.config.width
        keys = iter(jax.random.split(key, _DECODER_INIT_KEYS + 2 * self.layers))

        forward_width = width // 2
        backward_width = width - forward_width
        encoder = {}
        for index in range(self.layers):
            encoder[f"layer_{index}"] = {
                "forward": recurrent.init_gru(next(keys), width, forward_width),
                "backward": recurrent.init_gru(next(keys), width, backward_width),
            }

        decoder_layer = {
            "gru": recurrent.init_gru(next(keys), 2 * width, width),
            "start": recurrent.random_matrix(next(keys), width, width),
            "key": recurrent.random_matrix(next(keys), width, width),
            "output": recurrent.random_matrix(next(keys), width, 2 * width),
        }
        if self.scoring == "additive":
            decoder_layer["query"] = recurrent.random_matrix(next(keys), width, width)
            decoder_layer["score"] = recurrent.random_matrix(next(keys), 1, width)[0]
        words = {"embedding": recurrent.random_matrix(next(keys), self.config.vocab_size, width)}
        return {"encoder": encoder, "decoder": {"words": words, "layer_0": decoder_layer}}

    @property
    def cache_config(self) -> TransformerConfig:
        return replace(self.config, layers=1, heads=1, dtype="float32")

    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        return 1

    def source_cache(
        self, params: Params, sources: Padded, dropout_key: Array | None = None
    ) -> Cache:
        x = self._embed(params, sources.ids)
        is_real = _is_real_token(sources)
        for index in range(self.layers):
            x = self._dropout(x, dropout_key, site=index)
            layer_params = params["encoder"][f"layer_{index}"]
            x = recurrent.bidirectional_gru(self.config, layer_params, x, is_real)
        keys = linear(self.config, x, params["decoder"]["layer_0"]["key"])
        return (LayerCache(keys=keys[:, None], values=x[:, None]),)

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
        if slot is not None:
            return self._decode_one_slot(params, sources, slot_ids, cache, slot)
        outputs, _ = self._decode_all_slots(params, sources, slot_ids, cache, dropout_key)
        return self._dropout(outputs, dropout_key, _OUTPUT_DROPOUT_SITE), cache

    def source_weights(
        self, params: Params, sources: Padded[Array], query: Query, tokens: Array
    ) -> Array:
        cache = self.source_cache(params, sources)
        _, weights = self._decode_all_slots(params, sources, query.slot_ids, cache)
        return jnp.take_along_axis(weights, query.read[:, :, None], axis=1)[:, 0]

    def _decode_one_slot(
        self,
        params: Params,
        sources: Padded[Array],
        slot_ids: Int[Array, "B T"],
        cache: Cache,
        slot: Int[Array, "B"],
    ) -> tuple[Float[Array, "B 1 H"], Cache]:
        """Takes one step of generation, whose carry is kept in the cache's last entry."""
        keys, values = cache[0]
        is_first_slot = slot[:, None] == 0
        initial = self._initial_carry(params, sources, cache)
        carry = _DecoderCarry(
            state=jnp.where(is_first_slot, initial.state, keys[:, 0, -1]),
            output=jnp.where(is_first_slot, initial.output, values[:, 0, -1]),
        )

        input_ids = previous_tokens(sources, slot_ids, slot[:, None])[:, 0]
        carry, _ = self._step(params, sources, cache, carry, self._embed(params, input_ids))

        keys = keys.at[:, 0, -1].set(carry.state)
        values = values.at[:, 0, -1].set(carry.output)
        return carry.output[:, None], (LayerCache(keys, values),)

    def _decode_all_slots(
        self,
        params: Params,
        sources: Padded,
        slot_ids: Array,
        cache: Cache,
        dropout_key: Array | None = None,
    ) -> tuple[Float[Array, "B T H"], Float[Array, "B T S"]]:
        """Returns the decoder's output and attention weights at every slot of a given target."""

        def step(carry: _DecoderCarry, token: Array) -> tuple[_DecoderCarry, tuple[Array, Array]]:
            carry, weights = self._step(params, sources, cache, carry, token)
            return carry, (carry.output, weights)

        input_ids = previous_tokens(sources, slot_ids, all_slots(slot_ids))
        inputs = self._dropout(self._embed(params, input_ids), dropout_key, _INPUT_DROPOUT_SITE)
        # `scan` goes over the first axis, so the slots' axis is put first.
        inputs = inputs.swapaxes(0, 1)
        initial = self._initial_carry(params, sources, cache)
        _, by_slot = jax.lax.scan(step, initial, inputs)
        outputs, weights = by_slot
        return outputs.swapaxes(0, 1), weights.swapaxes(0, 1)

    def _initial_carry(self, params: Params, sources: Padded[Array], cache: Cache) -> _DecoderCarry:
        """Starts the decoder from the states in which the encoder's two directions end."""
        encoder_states = cache[0].values[:, 0]
        forward_width = self.config.width // 2
        at_last_token = encoder_states[jnp.arange(len(encoder_states)), sources.lengths - 1]
        forward_end = at_last_token[:, :forward_width]
        backward_end = encoder_states[:, 0, forward_width:]
        ends = jnp.hstack([forward_end, backward_end])
        state = jnp.tanh(linear(self.config, ends, params["decoder"]["layer_0"]["start"]))
        return _DecoderCarry(state, output=jnp.zeros_like(state))

    def _step(
        self,
        params: Params,
        sources: Padded[Array],
        cache: Cache,
        carry: _DecoderCarry,
        token_embedding: Float[Array, "B H"],
    ) -> tuple[_DecoderCarry, Float[Array, "B S"]]:
        """Returns the decoder's next carry, and its attention weights over the source."""
        config = self.config
        layer_params = params["decoder"]["layer_0"]
        source_width = sources.ids.shape[1]
        keys = cache[0].keys[:, 0, :source_width]
        values = cache[0].values[:, 0, :source_width]

        gru_input = jnp.hstack([token_embedding, carry.output])
        projected_input = linear(config, gru_input, layer_params["gru"]["input"])
        state = recurrent.gru_step(config, layer_params["gru"], carry.state, projected_input)

        is_real = _is_real_token(sources)
        weights = recurrent.attention_weights(config, layer_params, state, keys, is_real)
        context = (weights[:, :, None] * values).sum(axis=1)
        output = jnp.tanh(linear(config, jnp.hstack([state, context]), layer_params["output"]))
        return _DecoderCarry(state, output), weights

    def _embed(self, params: Params, ids: Array) -> Array:
        """Embeds the tokens of a source or a target, which share one table."""
        table = jnp.asarray(params["decoder"]["words"]["embedding"])
        return table[ids] * self.config.width**0.5

    def _dropout(self, x: Array, key: Array | None, site: int) -> Array:
        if key is None:
            return x
        return apply_dropout(x, self.config.dropout, jax.random.fold_in(key, site))


def _is_real_token(sources: Padded[Array]) -> Bool[Array, "B S"]:
    """Returns a mask that is false at the sources' padding."""
    return source_tokens(sources).mask[:, 0]
