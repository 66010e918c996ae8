"""All of a model but its weights: the backbone, and what training adds to it."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from etils import epath

from bison_jax.config import Config, DType, ModelConfig, check_value, flatten
from bison_jax.decoding import guessing
from bison_jax.errors import UserError, check_choice, first_line
from bison_jax.kinds import KINDS
from bison_jax.kinds.base import Network
from bison_jax.kinds.bison import Bison
from bison_jax.method import decisions, placeholders
from bison_jax.method.fields import Fields
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.pointer import Pointer
from bison_jax.method.vocabulary import Vocabulary
from bison_jax.models.families.base import Description
from bison_jax.runtime import devices
from bison_jax.tasks import TASKS
from bison_jax.text import exact, fields, marks
from bison_jax.text.spelling import Spelling, Word
from bison_jax.text.tokenizer import Encoded, Tokenizer

_FIRST_MARK = "bison_first_mark"  # in the config.json of a model whose tables have rows for marks
_CHOICES: dict[str, Collection[str]] = {
    "model.kind": KINDS,
    "model.layout": LAYOUTS,
    "data.task": TASKS,
    "placeholders.strategy": placeholders.STRATEGIES,
}


def check_setting(key: str, value: object, name: str | None = None) -> None:
    """As `check_value`, and that a choice is in its table."""
    check_value(key, value, name)
    if key in _CHOICES and not (key == "placeholders.strategy" and ":" in str(value)):
        check_choice(name or key, value, _CHOICES[key])


def _from(key: str) -> Any:
    return field(metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a model must know of its config in order to generate; saved as bison.json."""

    kind: str = _from("model.kind")
    task: str = _from("data.task")
    source_column: str = _from("data.source")
    target_column: str = _from("data.target")
    max_source_length: int = _from("data.max_source_length")
    max_target_length: int = _from("data.max_target_length")
    keep_source: str = _from("data.keep_source")
    exact_text: bool = _from("data.exact_text")
    layout: str = _from("model.layout")
    block_size: int = _from("model.block_size")
    pointer: bool = _from("model.pointer")
    vocabulary: str = _from("model.vocabulary")
    decisions: str | None = _from("model.decisions")
    dtype: DType = _from("model.dtype")
    strategy: str = _from("decode.strategy")
    batch_size: int | None = _from("decode.batch_size")

    @classmethod
    def of(cls, config: Config) -> "Settings":
        values = flatten(asdict(config))
        for key, value in values.items():
            check_setting(key, value)
        if not issubclass(KINDS[config.model.kind], Bison):
            for name in ("layout", "pointer", "vocabulary", "decisions"):  # A baseline has none.
                values[f"model.{name}"] = getattr(ModelConfig, name)
            values["data.exact_text"] = False
        return cls(**{name: values[key] for name, key in CONFIG_KEYS.items()})

    @property
    def model(self) -> ModelConfig:
        return ModelConfig(
            kind=self.kind, layout=self.layout, block_size=self.block_size, dtype=self.dtype
        )

    @property
    def answers(self) -> tuple[str, ...]:
        """The fixed ones, of the decision head."""
        return decisions.answers_of(self.decisions)

    @property
    def labels(self) -> tuple[str, ...]:
        """Of a source's fields, if it has any."""
        return TASKS[self.task].labels

    @property
    def keeps_source_end(self) -> bool:
        if self.keep_source == "auto":
            return TASKS[self.task].keep_source_end
        return self.keep_source == "end"


CONFIG_KEYS = {each.name: each.metadata["key"] for each in dataclasses.fields(Settings)}


@dataclass(frozen=True)
class ModelSpec:
    description: Description  # the backbone's config.json
    network: Network
    tokenizer: Tokenizer
    settings: Settings
    spelling: Spelling
    guide: guessing.Entries = field(default_factory=guessing.NO_ENTRIES.copy, compare=False)

    def __post_init__(self) -> None:
        # JAX would not complain of an index outside the table. A config may leave a length unset.
        source, target = self.settings.max_source_length, self.settings.max_target_length
        if source and target and source + target > self.network.config.positions:
            raise UserError(
                f"data.max_source_length ({source}) and data.max_target_length ({target}) add up "
                f"to more than the backbone's {self.network.config.positions} positions. "
                "Lower one of them."
            )

    @property
    def vocabulary(self) -> Vocabulary:
        return self.network.vocabulary if isinstance(self.network, Bison) else None

    @functools.cached_property
    def guide_table(self) -> np.ndarray:
        return guessing.as_table(self.guide)

    def with_vocabulary(self, vocabulary: Vocabulary) -> "ModelSpec":
        network = self.network
        if not isinstance(network, Bison) or len(vocabulary or ()) == network.config.vocab_size:
            return self
        return replace(self, network=replace(network, vocabulary=vocabulary))

    def unwritable_count(self, source_ids: list[int], target_ids: list[int]) -> int:
        """How many of the target's tokens are neither in the head nor there to be copied."""
        if self.vocabulary is None:
            return 0
        lacking = set(target_ids).difference(source_ids * self.settings.pointer, self.vocabulary)
        return sum(token in lacking for token in target_ids)

    def encode_sources(self, texts: Sequence[str]) -> list[Encoded]:
        limit, keep_end = self.settings.max_source_length, self.settings.keeps_source_end
        for text in texts:
            fields.check(text, self.settings.labels)
        encoded = self.source_ids(list(map(self.clipped_source, texts)))
        return [self.tokenizer.as_source(ids, limit, keep_end) for ids in encoded]

    def source_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Whole, and without [CLS] and the closing [SEP]."""
        return fields.encode(self.tokenizer, self.settings.labels, texts)

    def choices(self, targets: Sequence[str]) -> np.ndarray | None:
        """What the decision head should choose for each, if there is one."""
        answers = self.settings.answers
        return decisions.choices(answers, targets) if answers else None

    def clipped_source(self, text: str) -> str:
        positions = self.network.config.positions
        return self.tokenizer.clipped(text, positions, self.settings.keeps_source_end)

    def encode_targets(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        """Whole, and without [SEP]."""
        if not self.settings.exact_text:
            return self.tokenizer.encode(targets)
        settings, positions = self.settings, self.network.config.positions
        # While the limits are not set, the lowest that the data could lead to.
        slots = settings.max_target_length or positions // 2
        room = (settings.max_source_length or positions - slots) - 2
        sources = list(map(self.clipped_source, sources))
        distinct = list(set(sources)) if self.copies_unknown else []
        seen = zip(distinct, self.tokenizer.encode(distinct), strict=True)
        whole = {source for source, ids in seen if len(ids) <= room}
        pairs = list(map(exact.Pair, sources, targets, map(whole.__contains__, sources)))
        return exact.encode(self.tokenizer, self.spelling, pairs)

    @property
    def copies_unknown(self) -> bool:
        return self.settings.pointer and self.settings.vocabulary == "targets"

    def decode(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word] = {}) -> str:
        source = self.clipped_source(source)
        return self.tokenizer.decode(token_ids, self.spelling, source, typed, self.settings.pointer)

    def backbone_fingerprint(self) -> str:
        """Changes with the backbone's config and vocabulary."""
        described = [self.description, self.tokenizer.pieces(range(self.tokenizer.size))]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def read_spec(
    folder: epath.Path, settings: Settings, model: ModelConfig, spelling: Spelling | None
) -> ModelSpec:
    """Of a trained model, or without a `spelling` of a backbone."""
    try:
        description, network = KINDS[model.kind].read(folder, model)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder / 'config.json'} describes no model: {first_line(error)}. Restore the file."
        ) from error
    dtype = devices.compute_dtype(model.dtype)
    network = network.with_config(dtype=dtype, fused_attention=devices.fused_attention(dtype))
    if model.dropout is not None:
        network = network.with_config(dropout=model.dropout, attention_dropout=model.dropout)
    tokenizer = network.tokenizer(folder, is_trained=spelling is not None)
    if tokenizer.size > network.config.vocab_size:
        raise UserError(
            f"The tokeniser in {folder} has {tokenizer.size} tokens, but the model only "
            f"{network.config.vocab_size}. Use the tokeniser that belongs to the model."
        )
    if settings.exact_text and _FIRST_MARK not in description:
        size = network.config.vocab_size
        description = description | {_FIRST_MARK: size, "vocab_size": size + marks.COUNT}
        network = network.with_config(vocab_size=size + marks.COUNT)
    if _FIRST_MARK in description and isinstance(network, Bison):
        tokenizer = tokenizer.with_marks(network.config.vocab_size - marks.COUNT)
    if isinstance(network, Bison):
        network = _with_added_parts(network, settings, tokenizer)
    return ModelSpec(description, network, tokenizer, settings, spelling or Spelling())


def _with_added_parts(network: Bison, settings: Settings, tokenizer: Tokenizer) -> Bison:
    special, labels = tokenizer.special, fields.label_ids(tokenizer, settings.labels)
    return replace(
        network,
        pointer=Pointer(special.mask) if settings.pointer else None,
        fields=Fields(labels, special.sep) if labels else None,
        answer_count=len(settings.answers),
    )
