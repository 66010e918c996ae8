"""What an encoder family has to supply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn

from bison_jax.models.layers import TransformerConfig
from bison_jax.models.weights import Naming

Description = dict[str, Any]  # a config.json; a key that it leaves out has transformers' default


@dataclass(frozen=True, kw_only=True)
class Family:
    title: str
    example: str  # on the hub
    read_config: Callable[[Description], TransformerConfig]
    required: Mapping[str, object]  # keys of config.json, with the one value that `module` computes
    module: Callable[[TransformerConfig], nn.Module]  # with the methods of `Bert`
    naming: Naming
    model_class: str  # transformers'
    tokenizer_class: str  # for a checkpoint that names none
    layers_key: str = "num_hidden_layers"  # in config.json
