"""All of a model but its weights: the backbone, and what training adds to it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from etils import epath

from bison_jax import networks, parallel
from bison_jax.config import Config, block_size_of, flatten
from bison_jax.decoding import strategies
from bison_jax.decoding.layouts import Layout
from bison_jax.errors import UserError
from bison_jax.networks import Network
from bison_jax.tasks import TASKS
from bison_jax.text.spelling import Spelling
from bison_jax.text.tokenizer import Tokenizer

CONFIG_KEYS = {
    "kind": "model.kind",
    "task": "data.task",
    "source_column": "data.source",
    "target_column": "data.target",
    "max_source_length": "data.max_source_length",
    "max_target_length": "data.max_target_length",
    "keep_source": "data.keep_source",
    "layout": "model.layout",
    "block_size": "model.block_size",
    "dtype": "model.dtype",
    "strategy": "decode.strategy",
    "batch_size": "decode.batch_size",
}


@dataclass(frozen=True)
class Settings:
    """What a model must know of its training in order to generate; saved as bison.json."""

    kind: str
    task: str
    source_column: str
    target_column: str
    max_source_length: int
    max_target_length: int
    keep_source: str
    layout: str
    block_size: int
    dtype: str
    strategy: str
    batch_size: int | None

    @classmethod
    def of(cls, config: Config) -> "Settings":
        values = flatten(asdict(config))
        values["model.layout"] = "block" if block_size_of(config.model) else "full"
        return cls(**{name: values[key] for name, key in CONFIG_KEYS.items()})

    @property
    def keeps_source_end(self) -> bool:
        if self.keep_source == "auto":
            return TASKS[self.task].keep_source_end
        return self.keep_source == "end"


class Backbone(NamedTuple):
    description: dict[str, Any]  # its config.json
    network: Network
    tokenizer: Tokenizer

    def fingerprint(self) -> str:
        """Changes with the config and the vocabulary."""
        vocabulary = self.tokenizer.pieces(range(self.tokenizer.size))
        return hashlib.sha256(
            json.dumps([self.description, vocabulary], sort_keys=True).encode()
        ).hexdigest()


@dataclass(frozen=True)
class Blueprint:
    backbone: Backbone
    settings: Settings
    spelling: Spelling

    def __post_init__(self) -> None:
        # JAX would not complain of an index outside the table.
        settings, positions = self.settings, self.backbone.network.config.positions
        if settings.max_source_length + settings.max_target_length > positions:
            raise UserError(
                f"data.max_source_length ({settings.max_source_length}) and data.max_target_length "
                f"({settings.max_target_length}) add up to more than the backbone's "
                f"{positions} positions. Lower one of them."
            )

    @property
    def layout(self) -> Layout:
        block_size = self.settings.block_size if self.settings.layout == "block" else None
        return self.backbone.network.layout(self.settings.max_target_length, block_size)

    def strategy(self, strategy: str | strategies.Choose) -> strategies.Strategy:
        resolved, layout = strategies.resolve(strategy), self.layout
        if layout.is_causal and strategy != "left_to_right":
            raise UserError(f"A model of the kind {self.settings.kind} writes only left_to_right.")
        strategies.check(resolved, layout.block_size, self.backbone.network.config.vocab_size)
        return resolved


def read_backbone(
    folder: epath.Path, settings: Settings, dropout: float | None = None, layers: int | None = None
) -> Backbone:
    dtype = parallel.compute_dtype(settings.dtype)
    description, network = networks.read(settings.kind, folder, dtype, dropout, layers)
    network = networks.changed(network, fused_attention=parallel.fused_attention(dtype))
    tokenizer = Tokenizer(folder, network.config.family)
    if tokenizer.size > network.config.vocab_size:
        raise UserError(
            f"The tokeniser in {folder} has {tokenizer.size} tokens, but the model only "
            f"{network.config.vocab_size}. Use the tokeniser that belongs to the model."
        )
    return Backbone(description, network, tokenizer)
