"""An encoder's architecture, read from its Hugging Face config.json."""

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


def read_config(folder: epath.Path) -> Description:
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give a Hugging Face model folder or name.")
    return read_json(folder / "config.json")


def read_description(folder: epath.Path) -> Description:
    """The config.json of a supported encoder. A saved baseline has it inside its own."""
    config = read_config(folder)
    description: Description = config.get("backbone", config)
    family = FAMILIES.get(str(description.get("model_type", "bert")))
    require(folder, description, family.required if family else {"model_type": ""}, _what_works())
    return description


def require(
    folder: epath.Path, description: Description, values: Mapping[str, object], advice: str
) -> None:
    for key, value in values.items():
        if description.get(key, value) != value:
            raise UserError(
                f"{folder / 'config.json'} has {key} = {description[key]!r}, which is not "
                f"supported for this model.kind. {advice}"
            )


def encoder_config(description: Description) -> TransformerConfig:
    family = description.get("model_type", "bert")
    return dataclasses.replace(FAMILIES[family].read_config(description), family=family)


def with_first_layers(description: Description, count: int) -> Description:
    config = encoder_config(description)
    if count > config.layers:
        raise UserError(f"model.layers is {count}, but the encoder has {config.layers}. Lower it.")
    types = {key: x[:count] for key, x in description.items() if key == "layer_types" and x}
    return description | types | {FAMILIES[config.family].layers_key: count}


def load_params(config: TransformerConfig, folder: epath.Path) -> Params:
    """Without the "head", if the checkpoint has none for masked tokens."""
    shapes = jax.eval_shape(lambda: masked_lm.init_params(config, jax.random.key(0)))
    naming = FAMILIES[config.family].naming
    tensors = weights.read(naming, folder)
    if naming.of("head.bias") not in tensors:
        _log.info("The encoder has no masked-LM head, so a new one is trained.")
        tensors = {name: x for name, x in tensors.items() if name.startswith(f"{naming.body}.")}
        del shapes["head"]
    return weights.as_params(tensors, shapes, naming, folder)


def _what_works() -> str:
    *titles, last = (family.title for family in FAMILIES.values())
    return (
        f"What works is {', '.join(titles)} and {last}, as in "
        f"{', '.join(family.example for family in FAMILIES.values())}."
    )
