"""What a kind of model has to supply, for training, saving and generation."""

import abc
import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, Unpack

import jax
from etils import epath
from jax import Array

from bison_jax.config import ModelConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.decoding.scheduler import Answer
from bison_jax.method.layouts.cached import Memory
from bison_jax.method.loss import Hiding, Keys, Loss
from bison_jax.method.sequence import Query
from bison_jax.models import weights
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, TransformerConfig
from bison_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Network(abc.ABC):
    """A model of some kind, without its weights. Hashable, since compiled programs depend on it."""

    config: TransformerConfig
    usual_backbone: ClassVar[str] = ModelConfig.name  # what the default model.name stands for
    is_pretrained: ClassVar[bool] = True  # whether it takes weights from the backbone
    has_own_layers: ClassVar[bool] = False  # whether model.layers applies
    frozen: ClassVar[tuple[str, ...]] = ()  # the parts of the parameters that do not train

    @classmethod
    @abc.abstractmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> tuple[Description, Self]:
        """The backbone's config.json, and a network on it."""

    def tokenizer(self, folder: epath.Path) -> Tokenizer:
        return Tokenizer(folder, FAMILIES[self.config.family].tokenizer_class)

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    @abc.abstractmethod
    def init_params(self, key: Array) -> Params: ...

    def pretrained_params(self, folder: epath.Path) -> Params:
        """The parts of the parameters that come from the backbone."""
        return self.load_params(folder)

    def load_params(self, folder: epath.Path) -> Params:
        """Of a model that was saved whole."""
        return weights.as_params(
            weights.read(self.naming, folder), self.shapes, self.naming, folder
        )

    def fresh_params(self, pretrained: epath.Path | None, seed: int) -> Params:
        """What the backbone in `pretrained` has, and random weights for the rest."""
        params = self.pretrained_params(pretrained) if pretrained and self.is_pretrained else {}
        if params.keys() == self.shapes.keys():
            return params
        return dict(jax.device_get(jax.jit(self.init_params)(jax.random.key(seed)))) | params

    @functools.cached_property
    def shapes(self) -> Params:
        return dict(jax.eval_shape(self.init_params, jax.random.key(0)))

    @property
    def naming(self) -> weights.Naming:
        """Of the checkpoint that it is saved as."""
        return weights.Naming()

    @abc.abstractmethod
    def saved_description(self, description: Description) -> Description:
        """Its config.json, from the backbone's."""

    @abc.abstractmethod
    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, **hiding: Unpack[Hiding]
    ) -> Loss: ...

    @property
    def slot_copies(self) -> int:
        """How often a training sequence holds each slot, at most."""
        return 1

    def parts_met(self) -> tuple[list[str], list[str]]:
        """The parts of the parameters that a source's tokens go through, and those for a slot."""
        return list(self.shapes), list(self.shapes)

    def slots_per_block(self, slot_count: int) -> int:
        """How many slots generation uncovers before it turns to the next ones."""
        return 1

    @property
    def cache_config(self) -> TransformerConfig | None:
        """Of the layers whose keys and values generation keeps; None if it keeps none."""
        return self.config

    @abc.abstractmethod
    def source_cache(self, params: Params, sources: Padded[Array]) -> Cache:
        """The keys and values of the sources, where there is a cache."""

    @abc.abstractmethod
    def answer(self, params: Params, sources: Padded, query: Query, cache: Memory) -> Answer:
        """One step of generation."""
