"""An encoder's architecture, read from its Hugging Face config.json."""

from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from bison_jax.errors import UserError
from bison_jax.models import bert, names, weights
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.storage import read_json

# What `bert.py` computes. A config that leaves one of these out means the value given here.
_REQUIRED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
    "is_decoder": False,
}


def read_config(folder: epath.Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give a Hugging Face model folder or name.")
    return read_json(folder / "config.json")


def read_description(
    folder: epath.Path,
    required: Mapping[str, Any] = _REQUIRED,
    example: str = "google-bert/bert-base-uncased",
) -> dict[str, Any]:
    """The config.json of a supported backbone. A saved baseline has it inside its own."""
    path, config = folder / "config.json", read_config(folder)
    description: dict[str, Any] = config.get("backbone", config)
    for key, value in required.items():
        if description.get(key, value) != value:
            raise UserError(
                f"{path} has {key} = {description[key]!r}, and only {value!r} is supported for "
                f"this model.kind. Use a model like {example}."
            )
    if description.get("type_vocab_size", 2) < 2:
        raise UserError(f"{path} has one segment type. Use a BERT with two.")
    return description


def load_params(config: TransformerConfig, folder: epath.Path) -> Params:
    shapes = jax.eval_shape(lambda: bert.init_params(config, jax.random.key(0)))
    return weights.load(shapes, names.BERT, folder)


def bert_config(
    description: dict[str, Any], dtype: str, dropout: float | None
) -> TransformerConfig:
    """`dropout` overrides both of the backbone's rates. Absent sizes are bert-base's."""
    get = description.get
    return TransformerConfig(
        vocab_size=get("vocab_size", 30522),
        width=get("hidden_size", 768),
        layers=get("num_hidden_layers", 12),
        heads=get("num_attention_heads", 12),
        mlp_width=get("intermediate_size", 3072),
        positions=get("max_position_embeddings", 512),
        segments=get("type_vocab_size", 2),
        norm_epsilon=get("layer_norm_eps", 1e-12),
        dropout=get("hidden_dropout_prob", 0.1) if dropout is None else dropout,
        attention_dropout=get("attention_probs_dropout_prob", 0.1) if dropout is None else dropout,
        dtype=dtype,
    )
