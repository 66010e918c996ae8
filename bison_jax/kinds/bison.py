"""BiSon: a masked-LM encoder that writes by uncovering placeholders."""

import functools
from dataclasses import dataclass
from typing import Self, Unpack

import jax.numpy as jnp
from etils import epath
from jax import Array

from bison_jax.config import ModelConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.decoding.scheduler import Answer
from bison_jax.kinds.base import Network
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.cached import Cached, Memory
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.loss import Hiding, Keys, Loss, summed_loss
from bison_jax.method.sequence import Query, source_tokens
from bison_jax.models import backbone, masked_lm
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, TransformerConfig
from bison_jax.models.weights import Naming


@dataclass(frozen=True)
class Bison(Network):
    layout: FullLayout

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> tuple[Description, Self]:
        description, layout = backbone.read_description(folder), LAYOUTS[model.layout]
        return description, cls(backbone.encoder_config(description), layout(model.block_size))

    def init_params(self, key: Array) -> Params:
        return masked_lm.init_params(self.config, key)

    def pretrained_params(self, folder: epath.Path) -> Params:
        return backbone.load_params(self.config, folder)

    @property
    def naming(self) -> Naming:
        return FAMILIES[self.config.family].naming

    def saved_description(self, description: Description) -> Description:
        family = self.config.family
        return description | {"model_type": family, "architectures": [FAMILIES[family].model_class]}

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, **hiding: Unpack[Hiding]
    ) -> Loss:
        return summed_loss(params, batch, keys, encoder=self.config, layout=self.layout, **hiding)

    @property
    def slot_copies(self) -> int:
        return self.layout.slot_copies

    def slots_per_block(self, slot_count: int) -> int:
        return self.layout.slots_per_block(slot_count)

    @property
    def cache_config(self) -> TransformerConfig | None:
        return self.config if isinstance(self.layout, Cached) else None

    def source_cache(self, params: Params, sources: Padded[Array]) -> Cache:
        return masked_lm.encode(self.config, params, source_tokens(sources))[1]

    def answer(self, params: Params, sources: Padded, query: Query, cache: Memory) -> Answer:
        encode = functools.partial(masked_lm.encode, self.config, params)
        if cache and isinstance(self.layout, Cached):
            states, is_ready, cache = self.layout.step(encode, sources, query, cache)
        else:
            tokens = self.layout.sequence(sources, query.slot_ids, query.visible)
            read = jnp.minimum(sources.ids.shape[1] + query.read, tokens.ids.shape[1] - 1)
            states, _ = encode(tokens, read=read)
            is_ready = jnp.ones(len(states), bool)
        return Answer(masked_lm.logits(self.config, params, states), is_ready, cache)
