"""All of a model but its weights: the backbone, and what training adds to it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from etils import epath

from bison_jax import parallel
from bison_jax.config import Config, flatten
from bison_jax.decoding.layouts import BlockLayout, FullLayout, Layout
from bison_jax.errors import UserError
from bison_jax.models import backbone, bert
from bison_jax.tasks import TASKS
from bison_jax.text.spelling import Spelling
from bison_jax.text.tokenizer import Tokenizer

CONFIG_KEYS = {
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
        return cls(**{name: values[key] for name, key in CONFIG_KEYS.items()})

    @property
    def keeps_source_end(self) -> bool:
        if self.keep_source == "auto":
            return TASKS[self.task].keep_source_end
        return self.keep_source == "end"


class Backbone(NamedTuple):
    description: dict[str, Any]  # its config.json
    encoder: bert.BertConfig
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
        settings, positions = self.settings, self.backbone.encoder.positions
        if settings.max_source_length + settings.max_target_length > positions:
            raise UserError(
                f"data.max_source_length ({settings.max_source_length}) and data.max_target_length "
                f"({settings.max_target_length}) add up to more than the backbone's "
                f"{positions} positions. Lower one of them."
            )

    @property
    def layout(self) -> Layout:
        encoder, slot_count = self.backbone.encoder, self.settings.max_target_length
        if self.settings.layout == "full":
            return FullLayout(encoder, slot_count)
        return BlockLayout(encoder, slot_count, min(self.settings.block_size, slot_count))


def read_backbone(folder: epath.Path, dtype: str, dropout: float | None = None) -> Backbone:
    description = backbone.read_description(folder)
    encoder = backbone.bert_config(description, parallel.compute_dtype(dtype), dropout)
    tokenizer = Tokenizer(folder)
    if tokenizer.size > encoder.vocab_size:
        raise UserError(
            f"The tokeniser in {folder} has {tokenizer.size} tokens, but the model only "
            f"{encoder.vocab_size}. Use the tokeniser that belongs to the model."
        )
    return Backbone(description, encoder, tokenizer)
