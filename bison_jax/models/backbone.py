"""An encoder's architecture, read from its Hugging Face config.json."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from bison_jax.errors import UserError
from bison_jax.models import masked_lm, names, weights
from bison_jax.models.layers import Params, RotaryLayer, TransformerConfig
from bison_jax.models.weights import Naming
from bison_jax.storage import read_json

Description = dict[str, Any]  # a config.json; a key that it leaves out has transformers' default


def _bert(description: Description) -> TransformerConfig:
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
        dropout=get("hidden_dropout_prob", 0.1),
        attention_dropout=get("attention_probs_dropout_prob", 0.1),
    )


def _roberta(description: Description) -> TransformerConfig:
    """Its positions begin after the padding token's id."""
    config, first = _bert(description), description.get("pad_token_id", 1) + 1
    return dataclasses.replace(config, first_position=first, positions=config.positions - first)


def _modernbert(description: Description) -> TransformerConfig:
    get = description.get
    layers = get("num_hidden_layers", 22)
    return TransformerConfig(
        vocab_size=get("vocab_size", 50368),
        width=get("hidden_size", 768),
        layers=layers,
        heads=get("num_attention_heads", 12),
        mlp_width=get("intermediate_size", 1152),
        positions=get("max_position_embeddings", 8192),
        segments=0,
        norm_epsilon=get("norm_eps", 1e-5),
        dropout=get("mlp_dropout", 0.0),
        attention_dropout=get("attention_dropout", 0.0),
        has_biases=False,
        rotary_layers=tuple(_rotary_layer(description, number) for number in range(layers)),
    )


def _rotary_layer(description: Description, number: int) -> RotaryLayer:
    """transformers 5 writes `layer_types` and `rope_parameters`, and 4 the other keys."""
    get = description.get
    is_local = number % get("global_attn_every_n_layers", 3) != 0
    if get("layer_types"):
        is_local = description["layer_types"][number] == "sliding_attention"
    rope = (get("rope_parameters") or {}).get("sliding_attention" if is_local else "full_attention")
    if (rope or {}).get("rope_type", "default") != "default" or get("rope_scaling"):
        raise UserError(f"Scaled rotary positions are not supported. {names.ENCODERS}")
    base = get("global_rope_theta", 160_000)
    base = (get("local_rope_theta", 10_000) or base) if is_local else base
    reach = get("local_attention", 128) // 2 if is_local else None
    return RotaryLayer(float((rope or {}).get("rope_theta") or base), reach)


class Family(NamedTuple):
    config: Callable[[Description], TransformerConfig]
    naming: Naming
    architecture: str  # transformers' class
    required: Mapping[str, Any]  # what our modules compute, and a missing key means


_AS_BERT = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
    "is_decoder": False,
}
_AS_MODERNBERT = {
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "tie_word_embeddings": True,
    "decoder_bias": True,
    **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
}
FAMILIES = {
    "bert": Family(_bert, names.BERT, "BertForMaskedLM", _AS_BERT),
    "roberta": Family(_roberta, names.ROBERTA, "RobertaForMaskedLM", _AS_BERT),
    "xlm-roberta": Family(_roberta, names.ROBERTA, "XLMRobertaForMaskedLM", _AS_BERT),
    "modernbert": Family(_modernbert, names.MODERNBERT, "ModernBertForMaskedLM", _AS_MODERNBERT),
}


def read_config(folder: epath.Path) -> Description:
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give a Hugging Face model folder or name.")
    return read_json(folder / "config.json")


def read_description(folder: epath.Path) -> Description:
    """The config.json of a supported encoder. A saved baseline has it inside its own."""
    config = read_config(folder)
    description: Description = config.get("backbone", config)
    family = FAMILIES.get(str(description.get("model_type", "bert")))
    require(folder, description, family.required if family else {"model_type": ""}, names.ENCODERS)
    return description


def require(
    folder: epath.Path, description: Description, values: Mapping[str, Any], advice: str
) -> None:
    for key, value in values.items():
        if description.get(key, value) != value:
            raise UserError(
                f"{folder / 'config.json'} has {key} = {description[key]!r}, which is not "
                f"supported for this model.kind. {advice}"
            )


def encoder_config(
    description: Description, dtype: str, dropout: float | None
) -> TransformerConfig:
    """`dropout` overrides all of the backbone's rates."""
    family = description.get("model_type", "bert")
    rates: Any = {} if dropout is None else {"dropout": dropout, "attention_dropout": dropout}
    config = FAMILIES[family].config(description)
    return dataclasses.replace(config, family=family, dtype=dtype, **rates)


def load_params(config: TransformerConfig, folder: epath.Path) -> Params:
    shapes = jax.eval_shape(lambda: masked_lm.init_params(config, jax.random.key(0)))
    return weights.load(shapes, FAMILIES[config.family].naming, folder)
