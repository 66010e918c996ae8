"""The kinds of model, behind the one interface that training, saving and generation use."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
from etils import epath

from bison_jax.baselines import gpt2, seq2seq
from bison_jax.config import Config, block_size_of
from bison_jax.data.batches import Batch
from bison_jax.decoding.layouts import BlockLayout, FullLayout, Layout
from bison_jax.method.loss import summed_loss
from bison_jax.models import backbone, masked_lm, weights
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.models.weights import Naming
from bison_jax.text.tokenizer import SpecialTokens


class Network(Protocol):
    """Hashable, since compiled programs depend on it."""

    @property
    def config(self) -> TransformerConfig: ...

    @property
    def naming(self) -> Naming:
        """Of the checkpoint that it is saved as."""

    def init_params(self, key: jax.Array) -> Params: ...

    def pretrained_params(self, folder: epath.Path) -> Params:
        """The parts of the parameters that come from the backbone."""

    def loss(
        self,
        params: Params,
        batch: Batch,
        placeholder_key: jax.Array,
        dropout_key: jax.Array | None,
        *,
        special: SpecialTokens,
        config: Config,
    ) -> tuple[jax.Array, jax.Array]:
        """Summed over the tokens that carry loss, and their number."""

    def layout(self, slot_count: int, block_size: int | None) -> Layout: ...

    def saved_description(self, description: dict[str, Any]) -> dict[str, Any]:
        """Its config.json, from the backbone's."""


@dataclass(frozen=True)
class Bison:
    config: TransformerConfig

    @property
    def naming(self) -> Naming:
        return backbone.FAMILIES[self.config.family].naming

    def init_params(self, key: jax.Array) -> Params:
        return masked_lm.init_params(self.config, key)

    def pretrained_params(self, folder: epath.Path) -> Params:
        return backbone.load_params(self.config, folder)

    def loss(
        self,
        params: Params,
        batch: Batch,
        placeholder_key: jax.Array,
        dropout_key: jax.Array | None,
        *,
        special: SpecialTokens,
        config: Config,
    ) -> tuple[jax.Array, jax.Array]:
        return summed_loss(
            *(params, batch, placeholder_key, dropout_key),
            encoder=self.config,
            special=special,
            placeholders=config.placeholders,
            block_size=block_size_of(config.model),
        )

    def layout(self, slot_count: int, block_size: int | None) -> Layout:
        if block_size is None:
            return FullLayout(self.config, slot_count)
        return BlockLayout(self.config, slot_count, min(block_size, slot_count))

    def saved_description(self, description: dict[str, Any]) -> dict[str, Any]:
        family = self.config.family
        architectures = [backbone.FAMILIES[family].architecture]
        return description | {"model_type": family, "architectures": architectures}


def read(
    kind: str, folder: epath.Path, dtype: str, dropout: float | None, layers: int | None
) -> tuple[dict[str, Any], Network]:
    """The backbone's config.json, and a network of that kind on it."""
    if kind == "gpt2":
        description = backbone.read_config(folder)
        backbone.require(folder, description, gpt2.REQUIRED, f"Use a model like {gpt2.NAME}.")
        return description, gpt2.Gpt2(gpt2.gpt2_config(description, dtype, dropout))
    description = backbone.read_description(folder)
    config = backbone.encoder_config(description, dtype, dropout)
    if kind == "bison":
        return description, Bison(config)
    layers = backbone.read_config(folder).get("layers", layers or seq2seq.LAYERS)
    network = seq2seq.EncoderDecoder if kind == "encoder_decoder" else seq2seq.BertDecoder
    return description, network(config, layers)


def changed(network: Any, **fields: Any) -> Network:
    """With other values in its config."""
    return replace(network, config=replace(network.config, **fields))


def shapes(network: Network) -> Params:
    return dict(jax.eval_shape(network.init_params, jax.random.key(0)))


def load_params(network: Network, folder: epath.Path) -> Params:
    """Of a model that was saved whole."""
    return weights.load(shapes(network), network.naming, folder)


def fresh_params(network: Network, pretrained: epath.Path | None, seed: int) -> Params:
    """What the backbone in `pretrained` has, and random weights for the rest."""
    params = {} if pretrained is None else network.pretrained_params(pretrained)
    if params.keys() == shapes(network).keys():
        return params
    return dict(jax.device_get(jax.jit(network.init_params)(jax.random.key(seed)))) | params
