"""A kind of model supplies a `Network`, through which it is trained, saved and run."""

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
from bison_jax.method.passes import DecodeCache, Keys, Loss, Pass, Query
from bison_jax.models import tensor_files, weights
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime import storage
from bison_jax.settings import Settings
from bison_jax.text.tokenizer import Tokenizer

# The class for each model.kind. It is imported on demand, so nothing else needs the baselines.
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
    """A network is a model's computation, without its weights.

    Compiled programs are looked up by their network, so it is frozen and can be hashed.
    """

    config: TransformerConfig
    description: Description = field(default_factory=dict, compare=False, kw_only=True)

    usual_backbone: ClassVar[str] = BERT_BASE  # what `auto` stands for, in a baseline
    is_pretrained: ClassVar[bool] = True  # whether it takes weights from the backbone
    has_own_layers: ClassVar[bool] = True  # whether model.layers applies
    has_placeholders: ClassVar[bool] = False  # Without them it writes only from left to right.
    attends_to_source: ClassVar[bool] = False  # whether `source_weights` gives one attention
    frozen: ClassVar[tuple[str, ...]] = ()  # the parts of the parameters that never train

    @classmethod
    @abc.abstractmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        """Builds the network on a folder's backbone, whose config.json becomes `description`."""

    @classmethod
    def effective_settings(cls, settings: Settings) -> Settings:
        """Switches off the settings that this kind of model has no use for."""
        return settings

    def built_for(self, codec: Codec) -> Self:
        """Returns the network with all the parts that the codec and its settings call for."""
        return self

    def tokenizer(self, folder: epath.Path) -> Tokenizer:
        usual_class = FAMILIES[self.config.family].tokenizer_class
        return Tokenizer(folder, usual_class)

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    def with_vocab_size(self, size: int) -> Self:
        """Returns the network with an embedding table of this many tokens."""
        if size == self.config.vocab_size:
            return self
        described = replace(self, description=self.description | {"vocab_size": size})
        return described.with_config(vocab_size=size)

    # The weights.

    @abc.abstractmethod
    def init_params(self, key: Array) -> Params: ...

    @functools.cached_property
    def shapes(self) -> Params:
        """Returns the tree of the parameters, with a shape and a dtype in place of each."""
        return dict(jax.eval_shape(self.init_params, jax.random.key(0)))

    def pretrained_params(self, folder: epath.Path) -> Params:
        """Loads the parts of the parameters that come from the backbone."""
        return self.load_params(folder)

    def complete_params(self, params: Params, seed: int) -> Params:
        """Keeps those of `params` that the network uses, and draws the rest at random."""
        needed_paths = flatten_dict(self.shapes).keys()
        given = {path: x for path, x in flatten_dict(params).items() if path in needed_paths}
        if given.keys() == needed_paths:
            return unflatten_dict(given)

        def init_missing(key: Array) -> dict[tuple[str, ...], Array]:
            fresh = flatten_dict(self.init_params(key))
            return {path: x for path, x in fresh.items() if path not in given}

        missing = jax.device_get(jax.jit(init_missing)(jax.random.key(seed)))
        return unflatten_dict(given | missing)

    def load_params(self, folder: epath.Path) -> Params:
        """Loads the parameters of a model that was saved whole."""
        tensors = weights.read(self.naming, folder)
        return weights.as_params(tensors, self.shapes, self.naming, folder)

    def save_params(self, params: Params, folder: epath.Path, step: int) -> None:
        """Saves the parameters so that a reader sees the old or the new, never a mixture."""
        with storage.replacing(folder / tensor_files.SAFETENSORS) as partial:
            weights.save(params, self.naming, partial, {"step": str(step)})

    @property
    def naming(self) -> weights.Naming:
        """Returns how the tensors are named in a saved checkpoint."""
        return weights.Naming()

    @abc.abstractmethod
    def saved_description(self) -> Description:
        """Returns the contents of a saved model's config.json."""

    # Training.

    @abc.abstractmethod
    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, placeholders: PlaceholdersConfig
    ) -> Loss: ...

    def with_tracks(self, batch: Batch[Array]) -> Batch[Array]:
        """Adds the hints' tracks to a batch, ahead of the train step.

        It is for a model that uncovers token by token, whose tracks follow from the data alone.
        """
        return batch

    # What the work costs.

    @abc.abstractmethod
    def tokens_after_source(self, slot_count: float, target_length: float) -> float:
        """Returns how many tokens a training sequence has after its source, at most."""

    @property
    def head_size(self) -> int:
        """Returns how many tokens the vocabulary head covers."""
        return self.config.vocab_size

    @property
    def slot_depth(self) -> int:
        """Returns how many layers a slot goes through."""
        return self.config.layers

    def source_and_slot_parts(self) -> tuple[list[str], list[str]]:
        """Names the parts of the parameters that a source token uses, and those a slot uses."""
        return list(self.shapes), list(self.shapes)

    # Generation.

    def slots_per_block(self, slot_count: int) -> int:
        """Returns how many slots generation uncovers before it turns to the next ones."""
        return 1

    @property
    def has_forms(self) -> bool:
        """Tells whether a prediction gives the forms of its tokens too."""
        return False

    @property
    def pools_source(self) -> bool:
        """Tells whether `prefill` gives the mean of the source's last states."""
        return False

    @property
    def uncovers_token_by_token(self) -> bool:
        """Tells whether placeholders are uncovered one by one, from the left and from a cache.

        No slot then sees a later one. So a query may read several slots, each as if the tokens
        before it were final, which is how drafts are verified. The baselines cannot do that.
        """
        return False

    @property
    @abc.abstractmethod
    def cache_config(self) -> TransformerConfig | None:
        """Describes the layers whose keys and values are cached. None means there is no cache."""

    @abc.abstractmethod
    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        """Returns how many entries a cache needs for the slots, beside those of the source."""

    @abc.abstractmethod
    def prefill(self, params: Params, sources: Padded[Array]) -> DecodeCache:
        """Encodes the sources, and returns a cache in which no slot has an entry yet."""

    @abc.abstractmethod
    def run_pass(
        self, params: Params, sources: Padded[Array], query: Query, cache: DecodeCache | None
    ) -> Pass:
        """Predicts the slots that the query reads. Without a cache it runs the whole sequence."""

    # Analysis. A query here reads one slot.

    def attention(
        self, params: Params, sources: Padded[Array], query: Query, layer: int
    ) -> Float[Array, "B heads S+T"]:
        """Returns the slot's attention weights in a layer, which is counted from 0.

        Only a network with placeholders has them.
        """
        raise NotImplementedError

    def source_weights(
        self, params: Params, sources: Padded[Array], query: Query, tokens: Int[Array, "B"]
    ) -> Float[Array, "B S"]:
        """Returns how much each position gave to the slot's token, if the network can tell."""
        raise NotImplementedError
