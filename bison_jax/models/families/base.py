"""Defines what a family of encoders has to supply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from bison_jax.models.layers import TransformerConfig
from bison_jax.models.weights import Naming

# A description is the content of a config.json. A key that it leaves out has transformers' default.
Description = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """Says how the checkpoints of one architecture are read, run and saved."""

    title: str  # its name in messages
    example: str  # the name of such a model on the hub
    read_config: Callable[[Description], TransformerConfig]
    required: Mapping[str, object]  # keys of config.json, with the one value that `module` supports
    module: Callable[[TransformerConfig], nn.Module]  # It must have the methods of `Bert`.
    naming: Naming
    model_class: str  # the class in transformers that opens a saved model
    tokenizer_class: str  # for a checkpoint that names none
    layers_key: str = "num_hidden_layers"  # the key of config.json for the number of layers
