"""An encoder's architecture, read from its Hugging Face config.json."""

from typing import Any

from etils import epath

from bison_jax.errors import UserError
from bison_jax.models.bert import BertConfig
from bison_jax.storage import read_json

# What `bert.py` computes. A config that leaves one of these out means the value given here.
_REQUIRED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
    "is_decoder": False,
}


def read_description(folder: epath.Path) -> dict[str, Any]:
    """The config.json of a supported encoder."""
    path = folder / "config.json"
    if not path.exists():
        raise UserError(f"{folder} has no config.json. Give a Hugging Face model folder or name.")
    description = read_json(path)
    for key, required in _REQUIRED.items():
        if description.get(key, required) != required:
            raise UserError(
                f"{path} has {key} = {description[key]!r}, and only {required!r} is supported. "
                "Use a BERT, such as google-bert/bert-base-uncased."
            )
    if description.get("type_vocab_size", 2) < 2:
        raise UserError(f"{path} has one segment type. Use a BERT with two.")
    return description


def bert_config(description: dict[str, Any], dtype: str, dropout: float | None) -> BertConfig:
    """`dropout` overrides both of the backbone's rates. Absent sizes are bert-base's."""
    get = description.get
    return BertConfig(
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
