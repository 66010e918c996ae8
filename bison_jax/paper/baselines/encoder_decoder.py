"""The paper's E&D is an encoder-decoder Transformer that is trained from random weights."""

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
from bison_jax.paper.baselines.causal import BASELINE_MODEL_TYPE, CausalTransformer
from bison_jax.paper.baselines.transformer import Stack

_DEFAULT_LAYERS = 6


@dataclass(frozen=True)
class EncoderDecoder(CausalTransformer):
    """Takes its width, its heads and its vocabulary from the backbone, but no weights."""

    layers: int  # of the decoder, and of an encoder that is not pretrained
    is_pretrained = False

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description = backbone.read_description(folder)
        # A saved baseline records its layers. A backbone's folder leaves them to the config.
        config_json = backbone.read_config_json(folder)
        layers = config_json.get("layers", model.layers or _DEFAULT_LAYERS)
        return cls(backbone.encoder_config(description), layers, description=description)

    @property
    def decoder(self) -> Stack:
        return Stack(replace(self.config, layers=self.layers), has_encoder=True)

    def init_params(self, key: Array) -> Params:
        encoder_key, decoder_key = jax.random.split(key)
        decoder_params = self.decoder.random_params(decoder_key)
        return self._init_encoder_params(encoder_key) | {"decoder": decoder_params}

    def saved_description(self) -> Description:
        return {
            "model_type": BASELINE_MODEL_TYPE,
            "layers": self.layers,
            "backbone": self.description,
        }

    def source_cache(
        self, params: Params, sources: Padded, dropout_key: Array | None = None
    ) -> Cache:
        encoder_states = self._encode(params, source_tokens(sources), dropout_key)
        variables = {"params": params["decoder"]}
        cache: Any = self.decoder.apply(variables, encoder_states, method="source_entries")
        return cache

    def _init_encoder_params(self, key: Array) -> Params:
        encoder = Stack(self.decoder.config)
        return {"encoder": encoder.random_params(key)}

    def _encode(self, params: Params, tokens: Tokens, dropout_key: Array | None) -> Array:
        encoder = Stack(self.decoder.config)
        states, _ = encoder.run(params["encoder"], tokens, dropout_key=dropout_key)
        return states
