"""`check` works on an encoder with random weights, and on texts of its made-up words."""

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
SOURCE_LIMIT = 56
SLOTS = 8
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS_IN_TEXTS = 200
_HEAD_WIDTH = 64
_ATTENTION_SHARPNESS = 55


def write_backbone(folder: epath.Path, size: str) -> None:
    sizes = SIZES[size]
    width = sizes["hidden_size"]
    sizes = sizes | {"num_attention_heads": width // _HEAD_WIDTH, "intermediate_size": 4 * width}
    storage.write_json(folder / "config.json", {"model_type": "bert", **sizes})
    words = [f"w{number}" for number in range(sizes["vocab_size"] - len(_SPECIAL_TOKENS))]
    storage.write_text(folder / "vocab.txt", "\n".join(_SPECIAL_TOKENS + words))


def examples(
    count: int, source_length: int = SOURCE_LIMIT - 2, slots: int = SLOTS
) -> list[Example]:
    """Makes pairs of several lengths, so that padding matters. A target is its source's start."""
    random = np.random.default_rng(0)
    rows = []
    for number in range(count):
        word_numbers = random.integers(_WORDS_IN_TEXTS, size=source_length - number % 4)
        words = [f"w{word_number}" for word_number in word_numbers]
        target_length = slots - 1 - number % 2
        rows.append(Example(" ".join(words), " ".join(words[:target_length])))
    return rows


def config(backbone: epath.Path, dtype: str = "auto", is_cached: bool = False) -> Config:
    """Returns the config of the paper's model, or else of one with a cache and a pointer."""
    values = {
        "model.name": str(backbone),
        "model.pretrained": False,
        "model.dtype": dtype,
        "data.task": "pairs",
        "data.max_source_length": SOURCE_LIMIT,
        "data.max_target_length": SLOTS,
        "train.learning_rate": 1e-4,
    }
    if is_cached:
        values |= {"model.layout": "block", "model.block_size": 1, "model.pointer": True}
    return with_values(configs.read("dd"), values)


def model(backbone: epath.Path, dtype: str, is_cached: bool) -> Model:
    return starting_point(config(backbone, dtype, is_cached)).model


def params(backbone: epath.Path) -> Params:
    """Draws weights with sharp attention. Fresh ones attend too evenly for a fault to show."""
    network = model(backbone, "float32", is_cached=True).network
    drawn = network.complete_params({}, seed=0)
    factor = np.float32(_ATTENTION_SHARPNESS / network.config.width**0.5)
    for number in range(network.config.layers):
        for name in ("query", "key"):
            dense = drawn[f"layer_{number}"]["attention"][name]
            dense["weight"] = dense["weight"] * factor
    return drawn
