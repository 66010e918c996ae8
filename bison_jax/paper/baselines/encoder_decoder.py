"""The encoder-decoder Transformer (the paper's E&D), from random weights.

Width, heads and vocabulary are the backbone's. The output layer is tied to the decoder's words.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
from etils import epath
from jax import Array

from bison_jax.config import ModelConfig
from bison_jax.data.batches import Padded
from bison_jax.method.sequence import source_tokens
from bison_jax.models import backbone
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, Tokens
from bison_jax.paper.baselines.causal import CausalTransformer
from bison_jax.paper.baselines.transformer import Stack


@dataclass(frozen=True)
class EncoderDecoder(CausalTransformer):
    layers: int
    is_pretrained = False

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description = backbone.read_description(folder)
        layers = backbone.read_config(folder).get("layers", model.layers or 6)
        return cls(backbone.encoder_config(description), layers, description=description)

    @property
    def decoder(self) -> Stack:
        return Stack(replace(self.config, layers=self.layers), has_encoder=True)

    def init_params(self, key: Array) -> Params:
        encoder_key, decoder_key = jax.random.split(key)
        decoder = self.decoder.random_params(decoder_key)
        return self._encoder_params(encoder_key) | {"decoder": decoder}

    def saved_description(self) -> Description:
        # Under a type of its own, or transformers would open it as a BERT with random weights.
        return {
            "model_type": "bison_jax_baseline",
            "layers": self.layers,
            "backbone": self.description,
        }

    def source_cache(self, params: Params, sources: Padded, key: Array | None = None) -> Cache:
        encoded = self._encode(params, source_tokens(sources), key)
        cache: Any = self.decoder.apply({"params": params["decoder"]}, encoded, method="remember")
        return cache

    def _encoder_params(self, key: Array) -> Params:
        return {"encoder": Stack(self.decoder.config).random_params(key)}

    def _encode(self, params: Params, tokens: Tokens, key: Array | None) -> Array:
        return Stack(self.decoder.config).run(params["encoder"], tokens, key=key)[0]
