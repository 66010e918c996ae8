"""Reads a pretrained encoder from a Hugging Face folder: its config.json and its weights."""

import dataclasses
import logging
from collections.abc import Mapping

import jax
from etils import epath

from bison_jax.errors import UserError
from bison_jax.models import masked_lm, weights
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime.storage import read_json

_log = logging.getLogger(__name__)


def read_config_json(folder: epath.Path) -> Description:
    """Returns the folder's config.json as it is, whatever model it describes."""
    file = folder / "config.json"
    if not file.exists():
        raise UserError(f"{folder} has no config.json. Give a Hugging Face model folder or name.")
    return read_json(file)


def read_description(folder: epath.Path) -> Description:
    """Returns the encoder's config.json, and refuses an encoder that is not supported."""
    config_json = read_config_json(folder)
    # A saved baseline has the encoder's config.json inside its own.
    description: Description = config_json.get("backbone", config_json)
    family = FAMILIES.get(str(description.get("model_type", "bert")))
    # An unknown family is refused for its model_type, by requiring one that no model has.
    required = {"model_type": ""} if family is None else family.required
    require_values(folder, description, required, advice=_list_supported_families())
    return description


def require_values(
    folder: epath.Path, description: Description, required: Mapping[str, object], advice: str
) -> None:
    """Refuses a description that has another value for a required key. A key may be absent."""
    for key, value in required.items():
        if description.get(key, value) != value:
            raise UserError(
                f"{folder / 'config.json'} has {key} = {description[key]!r}, which is not "
                f"supported for this model.kind. {advice}"
            )


def encoder_config(description: Description) -> TransformerConfig:
    model_type = description.get("model_type", "bert")
    config = FAMILIES[model_type].read_config(description)
    return dataclasses.replace(config, family=model_type)


def with_first_layers(description: Description, count: int) -> Description:
    """Returns the description of the encoder cut down to its first `count` layers."""
    config = encoder_config(description)
    if count > config.layers:
        raise UserError(f"model.layers is {count}, but the encoder has {config.layers}. Lower it.")
    shortened = dict(description)
    if description.get("layer_types"):
        shortened["layer_types"] = description["layer_types"][:count]
    shortened[FAMILIES[config.family].layers_key] = count
    return shortened


def load_params(config: TransformerConfig, folder: epath.Path) -> Params:
    """Returns the encoder's parameters. They lack "head" if the checkpoint has no masked-LM one."""
    shapes = jax.eval_shape(lambda: masked_lm.init_params(config, jax.random.key(0)))
    naming = FAMILIES[config.family].naming
    tensors = weights.read(naming, folder)
    if naming.tensor_name("head.bias") not in tensors:
        _log.info("The encoder has no masked-LM head, so a new one is trained.")
        # The head of another task, such as a classifier, is dropped.
        body_prefix = f"{naming.body}."
        tensors = {name: x for name, x in tensors.items() if name.startswith(body_prefix)}
        del shapes["head"]
    return weights.as_params(tensors, shapes, naming, folder)


def _list_supported_families() -> str:
    titles = [family.title for family in FAMILIES.values()]
    examples = [family.example for family in FAMILIES.values()]
    return f"What works is {', '.join(titles[:-1])} and {titles[-1]}, as in {', '.join(examples)}."
