"""Typed settings. `Config()` is the recipe of `pairs`, which every config file overrides.

A key that names a kind, layout, task or strategy is text here: its table holds the choices.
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

AUTO, BERT_BASE = "auto", "google-bert/bert-base-uncased"
DType = Literal["auto", "float32", "bfloat16"]
Cut = Literal["nothing", "sources", "targets", "both"]


def _setting(default: Any, low: Any = None, high: float = math.inf, free: bool = False) -> Any:
    """A number's range. A key that is `free` may have another value when a run is resumed."""
    return field(default=default, metadata={"range": (low, high), "free": free})


class _Section:
    """Refuses unknown keys at the assignment, so that a typo cannot pass as a setting."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in type(self).__annotations__:
            section = type(self).__name__.removesuffix("Config").lower()
            raise _unknown_key(f"{section}.{name}".lstrip("."))
        if name in ("source", "target") and isinstance(value, (list, tuple)):
            value = ",".join(map(str, value))
        if name == "decisions" and isinstance(value, (list, tuple)):
            value = ",".join('"{}"'.format(str(each).replace('"', '""')) for each in value)
        if name == "freeze" and type(value) is int:
            value = str(value)
        super().__setattr__(name, _plain(value))


def _plain(value: object) -> object:
    """A path or a NumPy number as Python's own, which JSON can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


@dataclass
class ModelConfig(_Section):
    name: str = AUTO  # hub name or local folder
    pretrained: bool = True
    kind: str = "bison"
    layers: int | None = _setting(None, 1)  # the encoder's first so many; or a baseline's own
    slot_layers: int | None = _setting(None, 1)  # in one stream, the top ones; unset: all
    layout: str | None = None  # unset: a parent's, or `stream` where the other keys allow it
    block_size: int = _setting(1, 1)  # slots in a block, for that layout
    dtype: DType = "auto"
    dropout: float | str | None = _setting(AUTO, 0, 0.99)  # unset: as the backbone's config says
    revision: str | None = None  # of a hub model: a branch, tag or commit
    pointer: bool = True  # lets a slot copy from the source
    vocabulary: Literal["all", "targets"] = "targets"  # the tokens that the head covers
    lora_rank: int = _setting(0, 0, 1024)  # of the layers' updates; 0 trains all weights
    decisions: str | None = None  # fixed answers for a head on [CLS], as in "Yes,No"
    attention: Literal["additive", "dot"] = "additive"  # how the kind `rnn` scores the source


@dataclass
class DataConfig(_Section):
    task: str = "pairs"
    name: str | None = None  # for `tfds`: the data set, whose splits the next three name
    train: str | None = _setting(None, free=True)  # The examples are compared, not the paths.
    dev: str | None = _setting(None, free=True)
    test: str | None = _setting(None, free=True)
    source: str = "source"  # column names; commas separate several
    target: str = "target"
    encoding: str | None = _setting(None, free=True)  # of the files; unset: UTF-8, 16 or 32
    sheet: str | None = _setting(None, free=True)  # of workbooks; unset: the one that fits
    max_source_length: int | None = _setting(None, 3)  # with [CLS] and [SEP]; unset: all that fit
    max_target_length: int | None = _setting(None, 2)  # T, the number of slots
    cut: Cut | None = None  # to their limits; unset: those whose limit is set
    keep_source: Literal["auto", "start", "end"] = "auto"  # of one that is too long
    every_turn: bool = False  # DailyDialog: train on each turn, not only the last
    eval_limit: int | None = _setting(None, 0)  # unset scores all, 0 skips scoring
    seed: int = _setting(0, 0, 2**31 - 1)  # draws ShARC's dev rules and the demo's data
    exact_text: bool = True  # gives tokens their case and spacing, and bytes for all else
    marks: bool | None = None  # exact text as in format 3; unset: only after such a parent
    letters: bool | None = None  # a token for each character; unset: by the data
    phrases: bool | None = None  # a token for each fixed run in the targets; unset: likewise
    made_rows: int = _setting(0, 0, 100)  # ShARC: so many are added for each training row
    source_dropout: float = _setting(0.0, 0, 0.9)  # the share of its tokens that training drops


@dataclass
class PlaceholdersConfig(_Section):
    strategy: str = "auto"
    mean: float = _setting(0.5, 0, 1)
    std: float = _setting(0.6, 0)
    loss_on: Literal["all", "hidden"] = "hidden"
    suffix: float = _setting(0.5, 0, 1)  # share of the examples that hide a suffix instead


@dataclass
class TrainConfig(_Section):
    epochs: int = _setting(10, 1)
    steps: int | None = _setting(None, 1)  # wins over `epochs`
    minutes: float | None = _setting(None, 0.01, 10**6)  # for the whole run; it sets `steps`
    batch_size: int | None = _setting(None, 1)  # over all devices; unset: by those
    learning_rate: float | None = _setting(None, 0)  # unset: by the encoder's size
    schedule: Literal["linear", "inverse_sqrt"] = "linear"
    seed: int = _setting(0, 0, 2**31 - 1)
    accumulation: int | None = _setting(None, 1, free=True)  # passes a step; unset: by size
    rematerialize: bool = _setting(False, free=True)  # each layer again in the backward pass
    init_from: str | None = None  # a trained model, which takes the place of model.name
    update: str | None = None  # a run whose model and rows this one adds to
    eval_every: int | None = _setting(None, 1, free=True)  # steps; unset: each epoch
    patience: int | None = _setting(None, 1)  # dev scorings without a gain that end the run
    log_every: int = _setting(20, 1, free=True)
    checkpoint_every: int | None = _setting(None, 1, free=True)  # steps, beside the minutes
    checkpoint_minutes: float = _setting(5.0, 0, free=True)
    drive_gigabytes: float = _setting(8.0, 0, free=True)  # that a run may write to Google Drive
    profile_steps: int = _setting(0, 0, free=True)
    select: str | None = None  # the dev score that picks the best model; unset: the task's
    freeze: str | None = None  # "embeddings", or a number of lower layers with the embeddings
    freeze_rare: bool | None = None  # keeps rare tokens out of the model's files; unset: true
    optimizer: Literal["adam", "muon"] | None = None  # unset: by the encoder's size
    weight_decay: float = _setting(0.01, 0)
    warmup: float = _setting(0.1, 0, 1)  # the share of the steps in which the rate rises


@dataclass
class DecodeConfig(_Section):
    strategy: str = "left_to_right"
    batch_size: int | None = _setting(None, 1, free=True)  # rows at work; unset: by device
    show: int = _setting(0, 0, free=True)  # held-out answers that `train` prints step by step


@dataclass
class Config(_Section):
    """Every setting of a run; docs/configuration.md explains each."""

    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    placeholders: PlaceholdersConfig = field(default_factory=PlaceholdersConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)


_FIELDS = {
    f"{section}.{setting.name}": setting
    for section, section_type in Config.__annotations__.items()
    for setting in dataclasses.fields(section_type)
}
FREE_KEYS = {key for key, setting in _FIELDS.items() if setting.metadata.get("free")}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def flatten(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """{"train": {"seed": 0}} as {"train.seed": 0}."""
    return {f"{part}.{name}": x for part, values in sections.items() for name, x in values.items()}


def values_of(config: Config) -> dict[str, Any]:
    return flatten(dataclasses.asdict(config))


def unset(keys: Iterable[str]) -> dict[str, str | None]:
    """The values that leave these keys to be worked out."""
    return {key: AUTO if _FIELDS[key].default == AUTO else None for key in keys}


def with_values(config: Config, values: Mapping[str, object]) -> Config:
    changed = copy.deepcopy(config)
    for key, value in values.items():
        _assign(changed, key, value)
    return changed


def _assign(config: Config, key: str, value: object) -> None:
    section, name = key.split(".")
    setattr(getattr(config, section), name, value)


def check_value(key: str, value: Any, name: str | None = None) -> None:
    """Checks the type and range of `value` as the setting `key`, which the message calls `name`."""
    value, (kind, optional) = _plain(value), _type_of(key)
    if (value is None and optional) or value == AUTO == _FIELDS[key].default:
        return
    if typing.get_origin(kind) is Literal:
        check_choice(name or key, value, typing.get_args(kind))
        return
    accepted = (int, float) if kind is float else kind
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UserError(f"{name or key} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise UserError(f"{name or key} is too large: it must be below {2**63:,}.")
    low, high = _FIELDS[key].metadata.get("range", (None, None))
    if low is not None and not (low <= value <= high and math.isfinite(value)):
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name or key} must be {allowed}, not {value!r}.")


def override(config: Config, key: str, text: str) -> None:
    """Sets `key` from its spelling on the command line."""
    if key not in _FIELDS:
        raise _unknown_key(key)
    kind, optional = _type_of(key)
    value: Any = text
    if optional and text.lower() in ("none", "null", ""):
        value = None
    elif kind is bool:
        value = {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    elif kind in (int, float):
        try:
            value = kind(text)
        except ValueError:
            value = text  # refused below, in the same words as a value from a file
    check_value(key, value)
    _assign(config, key, value)


def _type_of(key: str) -> tuple[Any, bool]:
    """The setting's type, and whether it may be unset."""
    annotation: Any = _FIELDS[key].type
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return typing.get_args(annotation)[0], True
    return annotation, False


def _unknown_key(key: str) -> UserError:
    """The last part of a key says most of what was meant, so it counts before the section."""

    def likeness(known: str) -> tuple[float, float]:
        typed, name = key.lower().rpartition(".")[2], known.partition(".")[2]
        is_part = len(typed) > 3 and len(name) > 3 and (typed in name or name in typed)
        is_initials = "_" in name and typed == "".join(word[0] for word in name.split("_"))
        of_name = SequenceMatcher(None, typed, name).ratio()
        if is_part or is_initials:
            of_name = max(of_name, 0.8)
        return of_name, SequenceMatcher(None, key, known).ratio()

    best = max(_FIELDS, key=likeness)
    advice = f"Did you mean {best}?" if likeness(best)[0] >= 0.7 else suggest(key, _FIELDS)
    return UserError(f"Unknown config key {key}. {advice}")
