"""Defines every setting of a run, with its type and range.

`Config()` is the recipe of `pairs`, which every config file overrides. A key that names a kind,
layout, task or strategy is plain text here, and the table of those parts holds its choices.
"""

import copy
import dataclasses
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any, Literal

import numpy as np

from bison_jax.errors import UserError, check_choice, suggest

AUTO = "auto"
BERT_BASE = "google-bert/bert-base-uncased"
DType = Literal["auto", "float32", "bfloat16"]
Cut = Literal["nothing", "sources", "targets", "both"]
# A source has a chat's last message, and with it the system message, the earlier turns, or both.
ChatParts = Literal["last", "system", "turns", "all"]
Lists = Literal["answer", "references"]
# These keys give a model the order of `--order` and of `fit`.
ORDERS: dict[str, dict[str, object]] = {
    "left_to_right": {
        "model.layout": "stream",
        "placeholders.std": 0.6,
        "placeholders.suffix": 0.5,
        "decode.strategy": "left_to_right",
    },
    "any": {
        "model.layout": "any",
        "placeholders.std": 0.3,
        "placeholders.suffix": 0.2,
        "decode.strategy": "left_to_right,highest_probability",
    },
}

_MAX_SEED = 2**31 - 1
_INTEGER_LIMIT = 2**63
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_BOOLEAN_SPELLINGS = {"true": True, "1": True, "false": False, "0": False}
_NONE_SPELLINGS = ("none", "null", "")

# These decide which key is suggested for a mistyped one. A similarity lies between 0 and 1.
_MIN_SIMILARITY = 0.7
_ABBREVIATION_SIMILARITY = 0.8
_MIN_ABBREVIATION_LENGTH = 4


def _setting(default: Any, low: Any = None, high: float = math.inf, free: bool = False) -> Any:
    """Declares a key whose number must lie from `low` to `high`, if `low` is given.

    A key that is `free` may have another value when a run is resumed.
    """
    return field(default=default, metadata={"range": (low, high), "free": free})


class _Section:
    """Refuses unknown keys at the assignment, so that a typo cannot pass as a setting."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in type(self).__annotations__:
            section = type(self).__name__.removesuffix("Config").lower()
            raise _unknown_key_error(f"{section}.{name}".lstrip("."))
        super().__setattr__(name, _as_builtin(_as_stored(name, value)))


def _as_stored(name: str, value: object) -> object:
    """Converts a list or a number to text, for the keys that accept those but store text."""
    if name in ("source", "target", "fields") and isinstance(value, (list, tuple)):
        return ",".join(str(column) for column in value)
    if name == "decisions" and isinstance(value, (list, tuple)):
        # The answers are quoted as in CSV, so that one may contain a comma.
        escaped = [str(answer).replace('"', '""') for answer in value]
        return ",".join(f'"{answer}"' for answer in escaped)
    if name == "freeze" and type(value) is int:
        return str(value)
    return value


def _as_builtin(value: object) -> object:
    """Converts a path or a NumPy number to Python's own type, which JSON can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    return value


@dataclass
class ModelConfig(_Section):
    """Says which encoder a run starts from, and what is built on it."""

    name: str = AUTO  # a hub name or a local folder
    pretrained: bool = True
    kind: str = "bison"
    # How many of the encoder's first layers are used, or how many layers a baseline has.
    layers: int | None = _setting(None, low=1)
    # In one stream, how many of the top layers a slot goes through. Unset means all.
    slot_layers: int | None = _setting(None, low=1)
    layout: str | None = None  # unset: the parent's, or `stream` where the other keys allow it
    block_size: int = _setting(1, low=1)  # the slots of a block, in the block layout
    dtype: DType = "auto"
    dropout: float | str | None = _setting(AUTO, low=0, high=0.99)  # unset: the backbone's rate
    revision: str | None = None  # a branch, tag or commit of a hub model
    pointer: bool = True  # lets a slot copy from the source
    # Lets a slot see the characters of the token that it points at. Unset: chosen by the data.
    character_pointer: bool | None = None
    vocabulary: Literal["all", "targets"] = "targets"  # the tokens that the head covers
    lora_rank: int = _setting(0, low=0, high=1024)  # 0 trains all weights, without LoRA
    decisions: str | None = None  # fixed answers for a head on [CLS], as in "Yes,No"
    attention: Literal["additive", "dot"] = "additive"  # how the kind `rnn` scores the source


@dataclass
class DataConfig(_Section):
    """Says where the examples are, and how their texts become tokens."""

    task: str = "pairs"
    name: str | None = None  # for `tfds`: the data set, whose splits the next three keys name
    # The paths are free, since a resumed run compares the examples themselves.
    train: str | None = _setting(None, free=True)
    dev: str | None = _setting(None, free=True)
    test: str | None = _setting(None, free=True)
    source: str = "source"  # a column's name, or several with commas between them
    target: str = "target"
    fields: str | None = None  # columns that are the fields of one record, in the target's place
    lists: Lists | None = None  # what a list of texts is as a target; unset: several references
    encoding: str | None = _setting(None, free=True)  # unset: the files are UTF-8, 16 or 32
    sheet: str | None = _setting(None, free=True)  # unset: the workbook's sheet that fits
    chat: ChatParts | None = None  # what of a chat is the source; unset: chosen by the data
    keep_empty_targets: bool = False  # whether an empty target is an answer, and not a gap
    # The tokens of a source, with [CLS] and [SEP]. Unset means all that fit.
    max_source_length: int | None = _setting(None, low=3)
    max_target_length: int | None = _setting(None, low=2)  # T, the number of slots
    cut: Cut | None = None  # the texts that are cut to their limit; unset: those whose limit is set
    keep_source: Literal["auto", "start", "end"] = "auto"  # what stays of a source that is cut
    every_turn: bool = False  # DailyDialog: trains on each turn, not only the last
    size: int | None = _setting(None, low=1)  # Sudoku: the cells of a row; unset: 6
    clues: int | None = _setting(None, low=1)  # Sudoku: the given cells; unset: by the size
    eval_limit: int | None = _setting(None, low=0)  # unset scores all examples, and 0 skips scoring
    seed: int = _setting(0, low=0, high=_MAX_SEED)  # draws ShARC's dev rules, and made-up data
    exact_text: bool = True  # gives tokens their case and spacing, and bytes for all else
    marks: bool | None = None  # exact text as in format 3; unset: only after such a parent
    records: bool | None = None  # a token for each field of JSON; unset: chosen by the data
    letters: bool | None = None  # a token for each character; unset: chosen by the data
    phrases: bool | None = None  # a token for each fixed run in the targets; unset: likewise
    made_rows: int = _setting(0, low=0, high=100)  # ShARC: the rows added for each training row
    varied_rows: bool | None = None  # training varies what is copied; unset: chosen by the data
    # The share of a source's tokens that training drops.
    source_dropout: float = _setting(0.0, low=0, high=0.9)
    # The owner's words on what the model does, and a source to try. Its pages and card show them.
    about: str | None = _setting(None, free=True)
    example: str | None = _setting(None, free=True)


@dataclass
class PlaceholdersConfig(_Section):
    """Says which tokens of a target are hidden in training."""

    strategy: str = "auto"
    mean: float = _setting(0.5, low=0, high=1)
    std: float = _setting(0.6, low=0)
    loss_on: Literal["all", "hidden"] = "hidden"
    suffix: float = _setting(0.5, low=0, high=1)  # the share of examples that hide a suffix instead
    # In any order, this share of the placeholders that stand beside no token carries a loss.
    far_share: float | None = _setting(None, low=0, high=1)


@dataclass
class TrainConfig(_Section):
    """Says how long and by what rule the weights train, and when they are scored and saved."""

    epochs: int = _setting(10, low=1)
    steps: int | None = _setting(None, low=1)  # wins over `epochs`
    minutes: float | None = _setting(None, low=0.01, high=10**6)  # for the whole run; sets `steps`
    # The models that are judged in place of the one kept. Unset: chosen by the rows and the time.
    folds: int | None = _setting(None, low=0, high=20)
    batch_size: int | None = _setting(None, low=1)  # over all devices; unset: chosen by the devices
    learning_rate: float | None = _setting(None, low=0)  # unset: chosen by the encoder's size
    # How many times that rate the heads and hints have. Unset: chosen by the data.
    head_rate_factor: float | None = _setting(None, low=0)
    schedule: Literal["linear", "inverse_sqrt"] = "linear"
    seed: int = _setting(0, low=0, high=_MAX_SEED)
    # The passes that a step is split into. Unset, they are chosen by the size of the batch.
    accumulation: int | None = _setting(None, low=1, free=True)
    rematerialize: bool = _setting(False, free=True)  # recomputes each layer in the backward pass
    init_from: str | None = None  # a trained model, which takes the place of model.name
    update: str | None = None  # a run whose model and rows this one adds to
    eval_every: int | None = _setting(None, low=1, free=True)  # in steps; unset: each epoch
    patience: int | None = _setting(None, low=1)  # dev scorings without a gain that end the run
    log_every: int = _setting(20, low=1, free=True)
    checkpoint_every: int | None = _setting(None, low=1, free=True)  # in steps, beside the minutes
    checkpoint_minutes: float = _setting(5.0, low=0, free=True)
    drive_gigabytes: float = _setting(8.0, low=0, free=True)  # what a run may write to Google Drive
    profile_steps: int = _setting(0, low=0, free=True)
    select: str | None = None  # the dev score that picks the best model; unset: the task's
    freeze: str | None = None  # "embeddings", or a number of lower layers with the embeddings
    freeze_rare: bool | None = None  # keeps rare tokens out of the model's files; unset: true
    optimizer: Literal["adam", "muon"] | None = None  # unset: chosen by the encoder's size
    # What a step's dense layers multiply in. Unset: chosen by the machine, or else `model.dtype`.
    dtype: Literal["float32", "bfloat16"] | None = None
    weight_decay: float = _setting(0.01, low=0)
    warmup: float = _setting(0.1, low=0, high=1)  # the share of the steps in which the rate rises


@dataclass
class DecodeConfig(_Section):
    """Says how the model generates."""

    strategy: str = "left_to_right"  # or several with commas between them, of which dev picks one
    batch_size: int | None = _setting(None, low=1, free=True)  # unset: chosen by the device
    show: int = _setting(0, low=0, free=True)  # held-out answers that `train` prints step by step

    @property
    def strategies(self) -> list[str]:
        return [name.strip() for name in self.strategy.split(",")]


@dataclass
class Config(_Section):
    """Holds every setting of a run. docs/configuration.md explains each."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    placeholders: PlaceholdersConfig = field(default_factory=PlaceholdersConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)


def _fields_by_key() -> dict[str, dataclasses.Field[Any]]:
    fields = {}
    for section, section_type in Config.__annotations__.items():
        for setting in dataclasses.fields(section_type):
            fields[f"{section}.{setting.name}"] = setting
    return fields


_FIELDS = _fields_by_key()
# These keys may have other values when a run is resumed.
FREE_KEYS = {key for key, setting in _FIELDS.items() if setting.metadata.get("free")}


def flatten(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Turns {"train": {"seed": 0}} into {"train.seed": 0}."""
    flat = {}
    for section, values in sections.items():
        for name, value in values.items():
            flat[f"{section}.{name}"] = value
    return flat


def values_of(config: Config) -> dict[str, Any]:
    """Returns every value of the config under its key, such as "train.seed"."""
    return flatten(dataclasses.asdict(config))


def unset(keys: Iterable[str]) -> dict[str, Any]:
    """Returns the default value of each key, which leaves the key for a run to work out."""
    return {key: _FIELDS[key].default for key in keys}


def with_values(config: Config, values: Mapping[str, object]) -> Config:
    """Returns a copy of the config in which these keys have these values."""
    changed = copy.deepcopy(config)
    for key, value in values.items():
        _assign(changed, key, value)
    return changed


def override(config: Config, key: str, text: str) -> None:
    """Sets `key` from its spelling on the command line."""
    if key not in _FIELDS:
        raise _unknown_key_error(key)
    value = _parse(key, text)
    check_value(key, value)
    _assign(config, key, value)


def check_value(key: str, value: Any, name: str | None = None) -> None:
    """Checks the type and range of `value` as the setting `key`, which the message calls `name`."""
    name = name or key
    value = _as_builtin(value)
    setting = _FIELDS[key]
    value_type, is_optional = _type_of(key)
    if value is None and is_optional:
        return
    if value == AUTO and setting.default == AUTO:
        return

    if typing.get_origin(value_type) is Literal:
        check_choice(name, value, typing.get_args(value_type))
        return
    if not _has_type(value, value_type):
        raise UserError(f"{name} must be {_TYPE_NAMES[value_type]}, not {value!r}.")
    if isinstance(value, int) and abs(value) >= _INTEGER_LIMIT:
        raise UserError(f"{name} is too large: it must be below {_INTEGER_LIMIT:,}.")

    low, high = setting.metadata.get("range", (None, None))
    if low is not None and not (low <= value <= high and math.isfinite(value)):
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} must be {allowed}, not {value!r}.")


def _has_type(value: object, value_type: type) -> bool:
    if isinstance(value, bool):  # Python would accept it as an int.
        return value_type is bool
    if value_type is float:
        return isinstance(value, (int, float))
    return isinstance(value, value_type)


def _assign(config: Config, key: str, value: object) -> None:
    section, name = key.split(".")
    setattr(getattr(config, section), name, value)


def _parse(key: str, text: str) -> object:
    """Converts text to the key's type.

    Text that does not parse stays text, so that it is refused in the same words as a value from a
    config file.
    """
    value_type, is_optional = _type_of(key)
    if is_optional and text.lower() in _NONE_SPELLINGS:
        return None
    if value_type is bool:
        return _BOOLEAN_SPELLINGS.get(text.lower(), text)
    if value_type in (int, float):
        try:
            return value_type(text)
        except ValueError:
            return text
    return text


def _type_of(key: str) -> tuple[Any, bool]:
    """Returns the setting's type, and whether it may be None."""
    annotation: Any = _FIELDS[key].type
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return typing.get_args(annotation)[0], True
    return annotation, False


def _unknown_key_error(key: str) -> UserError:
    """Returns an error that suggests the key which was probably meant."""

    def similarity(candidate: str) -> tuple[float, float]:
        # The last part of a key says most of what was meant, so the section only breaks ties.
        return _name_similarity(key, candidate), SequenceMatcher(None, key, candidate).ratio()

    nearest = max(_FIELDS, key=similarity)
    if _name_similarity(key, nearest) >= _MIN_SIMILARITY:
        advice = f"Did you mean {nearest}?"
    else:
        advice = suggest(key, _FIELDS)
    return UserError(f"Unknown config key {key}. {advice}")


def _name_similarity(typed_key: str, candidate: str) -> float:
    """Compares two keys without their sections. "rate" and "lr" both resemble "learning_rate"."""
    typed = typed_key.lower().rpartition(".")[2]
    name = candidate.partition(".")[2]
    similarity = SequenceMatcher(None, typed, name).ratio()

    are_long_enough = min(len(typed), len(name)) >= _MIN_ABBREVIATION_LENGTH
    is_part = are_long_enough and (typed in name or name in typed)
    initials = "".join(word[0] for word in name.split("_"))
    is_initials = "_" in name and typed == initials
    if is_part or is_initials:
        return max(similarity, _ABBREVIATION_SIMILARITY)
    return similarity
