"""What a kind of model has to supply, for training, saving and generation."""

import abc
import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, Unpack

import jax
import jax.numpy as jnp
from etils import epath
from jax import Array

from bison_jax.config import ModelConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.decoding.scheduler import Answer
from bison_jax.method.layouts.cached import Memory, RowCache
from bison_jax.method.loss import Hiding, Keys, Loss
from bison_jax.method.sequence import Query
from bison_jax.models import tensor_files, weights
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, TransformerConfig
from bison_jax.runtime import storage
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

    def tokenizer(self, folder: epath.Path, is_trained: bool = False) -> Tokenizer:
        usual_class = FAMILIES[self.config.family].tokenizer_class
        return Tokenizer(folder, usual_class, is_trained=is_trained)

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

    def save_params(self, params: Params, folder: epath.Path, step: int) -> None:
        """A reader of the folder sees the old ones or the new ones, never a mixture."""
        with storage.replacing(folder / tensor_files.SAFETENSORS) as partial:
            weights.save(params, self.naming, partial, {"step": str(step)})

    def fresh_params(self, pretrained: epath.Path | None, seed: int) -> Params:
        """What the backbone in `pretrained` has, and random weights for the rest."""
        params = self.pretrained_params(pretrained) if pretrained and self.is_pretrained else {}
        return self.completed(params, seed)

    def completed(self, params: Params, seed: int) -> Params:
        """The parts of `params` that this network has a use for, and random ones for the rest."""
        kept = {part: x for part, x in params.items() if part in self.shapes}
        if kept.keys() == self.shapes.keys():
            return kept

        def lacking(key: Array) -> Params:
            return {part: x for part, x in self.init_params(key).items() if part not in kept}

        return dict(jax.device_get(jax.jit(lacking)(jax.random.key(seed)))) | kept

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

    @property
    def head_size(self) -> int:
        """How many tokens the vocabulary head covers."""
        return self.config.vocab_size

    def parts_met(self) -> tuple[list[str], list[str]]:
        """The parts of the parameters that a source's tokens go through, and those for a slot."""
        return list(self.shapes), list(self.shapes)

    def slots_per_block(self, slot_count: int) -> int:
        """How many slots generation uncovers before it turns to the next ones."""
        return 1

    @property
    def verifies_drafts(self) -> bool:
        """Whether a query may read several slots, each as if the tokens before it were final."""
        return False

    def slot_entries(self, slot_count: int, drafts: int) -> int:
        """The room that a cache needs beside the source."""
        return slot_count

    @property
    def cache_config(self) -> TransformerConfig | None:
        """Of the layers whose keys and values generation keeps; None if it keeps none."""
        return self.config

    @abc.abstractmethod
    def source_cache(self, params: Params, sources: Padded[Array]) -> Cache:
        """The keys and values of the sources, where there is a cache."""

    def first_cache(self, params: Params, sources: Padded[Array]) -> RowCache:
        """What generation keeps of the sources, before any slot has an entry."""
        return RowCache(self.source_cache(params, sources), jnp.zeros_like(sources.lengths))

    @abc.abstractmethod
    def answer(self, params: Params, sources: Padded, query: Query, cache: Memory) -> Answer:
        """One step of generation."""
