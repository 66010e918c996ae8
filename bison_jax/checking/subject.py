"""What is checked: an encoder with random weights, and texts of its made-up words."""

import numpy as np
from etils import epath

from bison_jax.config import Config, with_values
from bison_jax.data.examples import Example
from bison_jax.inference.model import Model
from bison_jax.models.layers import Params
from bison_jax.runtime import storage
from bison_jax.training import configs
from bison_jax.training.running.preparing import starting_point

SIZES = {
    "base": {"vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12},
    "tiny": {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1},
}
SOURCE_LIMIT, SLOTS = 56, 8
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = 200  # that the texts use


def write_backbone(folder: epath.Path, size: str) -> None:
    sizes, width = SIZES[size], SIZES[size]["hidden_size"]
    sizes = sizes | {"num_attention_heads": width // 64, "intermediate_size": 4 * width}
    storage.write_json(folder / "config.json", {"model_type": "bert", **sizes})
    words = (f"w{number}" for number in range(sizes["vocab_size"] - len(_SPECIAL)))
    storage.write_text(folder / "vocab.txt", "\n".join([*_SPECIAL, *words]))


def examples(
    count: int, source_length: int = SOURCE_LIMIT - 2, slots: int = SLOTS
) -> list[Example]:
    """Of several lengths, so that padding matters. A target is the start of its source."""
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        words = [f"w{x}" for x in random.integers(_WORDS, size=source_length - number % 4)]
        rows.append(Example(" ".join(words), " ".join(words[: slots - 1 - number % 2])))
    return rows


def config(backbone: epath.Path, dtype: str = "auto", is_cached: bool = False) -> Config:
    """The paper's model, or else one with the cache and the pointer of `pairs`."""
    values = {"model.name": str(backbone), "model.pretrained": False, "model.dtype": dtype}
    values |= {"data.max_source_length": SOURCE_LIMIT, "data.max_target_length": SLOTS}
    values |= {"data.task": "pairs", "train.learning_rate": 1e-4}
    if is_cached:
        values |= {"model.layout": "block", "model.block_size": 1, "model.pointer": True}
    return with_values(configs.read("dd"), values)


def model(backbone: epath.Path, dtype: str, is_cached: bool) -> Model:
    return starting_point(config(backbone, dtype, is_cached)).model


def params(backbone: epath.Path) -> Params:
    """Sharper than fresh ones, whose attention is so even that a fault in it would hardly show."""
    network = model(backbone, "float32", is_cached=True).network
    found = network.completed({}, seed=0)
    for number in range(network.config.layers):
        for name in ("query", "key"):
            dense = found[f"layer_{number}"]["attention"][name]
            dense["weight"] = dense["weight"] * np.float32(55 / network.config.width**0.5)
    return found
