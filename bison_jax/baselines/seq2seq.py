"""The encoder-decoder Transformer (E&D), and the same decoder after a frozen BERT (E&D+B).

Width, heads and vocabulary are the backbone's. The output layer is tied to the decoder's words.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from etils import epath

from bison_jax.baselines.causal import Causal, run, source_inputs
from bison_jax.baselines.transformer import Stack
from bison_jax.models import backbone, masked_lm
from bison_jax.models.layers import Cache, Params
from bison_jax.models.weights import Naming

LAYERS = 6


@dataclass(frozen=True)
class EncoderDecoder(Causal):
    layers: int = LAYERS
    naming: ClassVar = Naming()

    @property
    def decoder(self) -> Stack:
        return Stack(dataclasses.replace(self.config, layers=self.layers), has_encoder=True)

    def init_params(self, key: jax.Array) -> Params:
        encoder_key, decoder_key = jax.random.split(key)
        return {
            **self._encoder_params(encoder_key),
            "decoder": self.decoder.random_params(decoder_key),
        }

    def pretrained_params(self, folder: epath.Path) -> Params:
        return {}

    def source_cache(
        self, params: Params, ids: jax.Array, lengths: jax.Array, key: jax.Array | None = None
    ) -> Cache:
        encoded = self._encode(params, ids, *source_inputs(ids, lengths), key)
        cache: Any = self.decoder.apply(
            {"params": params["decoder"]}, encoded, method=Stack.remember
        )
        return cache

    def saved_description(self, description: dict[str, Any]) -> dict[str, Any]:
        # Under a type of its own, or transformers would open it as a BERT with random weights.
        return {"model_type": "bison_jax_baseline", "layers": self.layers, "backbone": description}

    def _encoder_params(self, key: jax.Array) -> Params:
        return {"encoder": Stack(self.decoder.config).random_params(key)}

    def _encode(
        self, params: Params, ids: jax.Array, positions: jax.Array, mask: jax.Array, key: Any
    ) -> jax.Array:
        return run(Stack(self.decoder.config), params["encoder"], key, ids, positions, mask)[0]


@dataclass(frozen=True)
class BertDecoder(EncoderDecoder):
    """The optimiser leaves alone what stands under "frozen"."""

    def pretrained_params(self, folder: epath.Path) -> Params:
        return {"frozen": _without_head(backbone.load_params(self.config, folder))}

    def _encoder_params(self, key: jax.Array) -> Params:
        return {"frozen": _without_head(masked_lm.init_params(self.config, key))}

    def _encode(
        self, params: Params, ids: jax.Array, positions: jax.Array, mask: jax.Array, key: Any
    ) -> jax.Array:
        frozen = jax.lax.stop_gradient(params["frozen"])
        return masked_lm.encode(self.config, frozen, ids, positions, jnp.zeros_like(ids), mask)


def _without_head(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != "head"}
