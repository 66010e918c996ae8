"""What a kind of model has to supply, for training, saving and generation."""

import abc
import functools
import pkgutil
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jaxtyping import Float, Int

from bison_jax.codec import Codec
from bison_jax.config import BERT_BASE, ModelConfig, PlaceholdersConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.method.passes import Keys, Loss, Memory, Pass, Query
from bison_jax.models import tensor_files, weights
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime import storage
from bison_jax.settings import Settings
from bison_jax.text.tokenizer import Tokenizer

# By model.kind. They are imported when they are asked for, so nothing else needs the baselines.
KINDS = {
    "bison": "bison_jax.method.bison:Bison",
    "encoder_decoder": "bison_jax.paper.baselines.encoder_decoder:EncoderDecoder",
    "bert_decoder": "bison_jax.paper.baselines.bert_decoder:BertDecoder",
    "gpt2": "bison_jax.paper.baselines.gpt2:Gpt2",
    "rnn": "bison_jax.paper.baselines.rnn:Recurrent",
}


def network_class(kind: str) -> type["Network"]:
    return pkgutil.resolve_name(KINDS[kind])


@dataclass(frozen=True)
class Network(abc.ABC):
    """A model's computation, without its weights. Compiled programs depend on it, so it hashes."""

    config: TransformerConfig
    description: Description = field(default_factory=dict, compare=False, kw_only=True)
    usual_backbone: ClassVar[str] = BERT_BASE  # what `auto` stands for, in a baseline
    is_pretrained: ClassVar[bool] = True  # whether it takes weights from the backbone
    has_own_layers: ClassVar[bool] = True  # whether model.layers applies
    has_placeholders: ClassVar[bool] = False  # Without them it writes only from left to right.
    attends_to_source: ClassVar[bool] = False  # by one attention, which `source_weights` gives
    frozen: ClassVar[tuple[str, ...]] = ()  # the parts of the parameters that never train

    @classmethod
    @abc.abstractmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        """On the backbone in this folder, whose config.json becomes the `description`."""

    @classmethod
    def effective_settings(cls, settings: Settings) -> Settings:
        """With those that it has no use for switched off."""
        return settings

    def built_for(self, codec: Codec) -> Self:
        """With all that the codec and its settings call for."""
        return self

    def tokenizer(self, folder: epath.Path) -> Tokenizer:
        usual_class = FAMILIES[self.config.family].tokenizer_class
        return Tokenizer(folder, usual_class)

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    def with_table_of(self, size: int) -> Self:
        if size == self.config.vocab_size:
            return self
        described = replace(self, description=self.description | {"vocab_size": size})
        return described.with_config(vocab_size=size)

    # The weights.

    @abc.abstractmethod
    def init_params(self, key: Array) -> Params: ...

    @functools.cached_property
    def shapes(self) -> Params:
        return dict(jax.eval_shape(self.init_params, jax.random.key(0)))

    def pretrained_params(self, folder: epath.Path) -> Params:
        """The parts of the parameters that come from the backbone."""
        return self.load_params(folder)

    def completed(self, params: Params, seed: int) -> Params:
        """Those of `params` that this network has a use for, and random ones for the rest."""
        wanted = flatten_dict(self.shapes).keys()
        kept = {path: x for path, x in flatten_dict(params).items() if path in wanted}

        def lacking(key: Array) -> dict[tuple[str, ...], Array]:
            return {k: x for k, x in flatten_dict(self.init_params(key)).items() if k not in kept}

        if kept.keys() != wanted:
            kept |= jax.device_get(jax.jit(lacking)(jax.random.key(seed)))
        return unflatten_dict(kept)

    def load_params(self, folder: epath.Path) -> Params:
        """Of a model that was saved whole."""
        tensors = weights.read(self.naming, folder)
        return weights.as_params(tensors, self.shapes, self.naming, folder)

    def save_params(self, params: Params, folder: epath.Path, step: int) -> None:
        """A reader of the folder sees the old ones or the new ones, never a mixture."""
        with storage.replacing(folder / tensor_files.SAFETENSORS) as partial:
            weights.save(params, self.naming, partial, {"step": str(step)})

    @property
    def naming(self) -> weights.Naming:
        """Of the checkpoint that it is saved as."""
        return weights.Naming()

    @abc.abstractmethod
    def saved_description(self) -> Description:
        """Its config.json."""

    # Training.

    @abc.abstractmethod
    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, placeholders: PlaceholdersConfig
    ) -> Loss: ...

    def with_tracks(self, batch: Batch[Array]) -> Batch[Array]:
        """For a model that writes token by token, whose tracks follow from the data alone."""
        return batch

    @abc.abstractmethod
    def slot_tokens(self, slot_count: float, target_length: float) -> float:
        """How many tokens a training sequence has after its source, at most."""

    @property
    def head_size(self) -> int:
        """How many tokens the vocabulary head covers."""
        return self.config.vocab_size

    @property
    def slot_depth(self) -> int:
        """How many layers a slot goes through."""
        return self.config.layers

    def parts_met(self) -> tuple[list[str], list[str]]:
        """The parts of the parameters that a source's tokens go through, and those for a slot."""
        return list(self.shapes), list(self.shapes)

    # Generation.

    def slots_per_block(self, slot_count: int) -> int:
        """How many slots generation uncovers before it turns to the next ones."""
        return 1

    @property
    def has_forms(self) -> bool:
        """Whether its predictions have."""
        return False

    @property
    def verifies_drafts(self) -> bool:
        """Whether a query may read several slots, each as if the tokens before it were final."""
        return False

    @property
    @abc.abstractmethod
    def cache_config(self) -> TransformerConfig | None:
        """Of the layers whose keys and values generation keeps; None if it keeps no memory."""

    @abc.abstractmethod
    def slot_entries(self, slot_count: int, read_count: int) -> int:
        """The room that a cache needs beside the source, for queries that read so many slots."""

    @abc.abstractmethod
    def prefill(self, params: Params, sources: Padded[Array]) -> Memory:
        """The memory of the sources, before any slot has an entry."""

    @abc.abstractmethod
    def run_pass(
        self, params: Params, sources: Padded[Array], query: Query, memory: Memory | None
    ) -> Pass: ...

    # Analysis. A query here reads one slot.

    def attention(
        self, params: Params, sources: Padded[Array], query: Query, layer: int
    ) -> Float[Array, "B heads S+T"]:
        """That of the slot, in a layer counted from 0. Only a network with placeholders has it."""
        raise NotImplementedError

    def source_weights(
        self, params: Params, sources: Padded[Array], query: Query, tokens: Int[Array, "B"]
    ) -> Float[Array, "B S"]:
        """How much each position gave to the slot's token, if the network can tell."""
        raise NotImplementedError
