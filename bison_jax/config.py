"""Typed settings. `Config()` is the base that every config file overrides."""

import dataclasses
import math
import os
import types
import typing
from dataclasses import dataclass, field
from typing import Any, Literal

from bison_jax.errors import UserError, suggest

TaskName = Literal["sharc", "dailydialog", "pairs", "tfds", "demo", "demo_dialogue"]


def _number(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


class _Settings:
    """Refuses unknown keys at the assignment, so that a typo cannot pass as a setting."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in type(self).__annotations__:
            section = type(self).__name__.removesuffix("Config").lower()
            raise _unknown_key(f"{section}.{name}".lstrip("."))
        if name == "source" and isinstance(value, (list, tuple)):
            value = ",".join(map(str, value))
        super().__setattr__(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


@dataclass
class ModelConfig(_Settings):
    name: str = "google-bert/bert-base-uncased"  # hub name or local folder
    pretrained: bool = True
    kind: Literal["bison", "encoder_decoder", "bert_decoder", "gpt2"] = "bison"
    layers: int | None = _number(None, 1)  # of the two encoder-decoder baselines; unset: 6
    layout: Literal["full", "block"] = "full"
    block_size: int = _number(8, 1)  # slots in a block, for that layout
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    dropout: float | None = _number(None, 0, 0.99)  # unset: as the backbone's config says


def block_size_of(model: ModelConfig) -> int | None:
    """None for the paper's layout, and for the baselines, which have no blocks."""
    return model.block_size if (model.kind, model.layout) == ("bison", "block") else None


@dataclass
class DataConfig(_Settings):
    task: TaskName = "pairs"
    name: str | None = None  # for `tfds`: the data set, whose splits the next three name
    train: str | None = None
    dev: str | None = None
    test: str | None = None
    source: str = "source"  # column names; commas separate several
    target: str = "target"
    max_source_length: int | None = _number(None, 3)  # with [CLS] and [SEP]; unset: by the data
    max_target_length: int | None = _number(None, 2)  # T, the number of slots; likewise
    keep_source: Literal["auto", "start", "end"] = "auto"  # of one that is too long
    every_turn: bool = False  # DailyDialog: train on each turn, not only the last
    eval_limit: int | None = _number(None, 0)  # unset scores all, 0 skips scoring
    seed: int = _number(0, 0, 2**31 - 1)  # draws ShARC's dev rules and the demo's data


@dataclass
class PlaceholdersConfig(_Settings):
    strategy: Literal["gaussian", "bernoulli", "all"] = "gaussian"
    mean: float = _number(0.5, 0, 1)
    std: float = _number(0.6, 0)
    loss_on: Literal["all", "hidden"] = "all"
    suffix: float = _number(0.0, 0, 1)  # share of the examples that hide a suffix instead


@dataclass
class TrainConfig(_Settings):
    epochs: int = _number(10, 1)
    steps: int | None = _number(None, 1)  # wins over `epochs`
    batch_size: int = _number(32, 1)  # over all devices
    learning_rate: float = _number(1e-4, 0)
    schedule: Literal["linear", "inverse_sqrt"] = "linear"
    seed: int = _number(0, 0, 2**31 - 1)
    accumulation: int | None = _number(None, 1)  # passes per step; unset: by size
    rematerialize: bool = False  # compute each layer again in the backward pass
    init_from: str | None = None  # a trained model, which takes the place of model.name
    eval_every: int | None = _number(None, 1)  # steps; unset: each epoch
    patience: int | None = _number(None, 1)  # dev scorings without a gain that end the run
    log_every: int = _number(20, 1)
    checkpoint_every: int = _number(1000, 1)
    checkpoint_minutes: float = _number(15.0, 0)
    drive_gigabytes: float = _number(8.0, 0)  # that a run may write to Google Drive
    profile_steps: int = _number(0, 0)


@dataclass
class DecodeConfig(_Settings):
    strategy: str = "left_to_right"
    batch_size: int | None = _number(None, 1)  # rows at work, over all devices; unset: by device
    show: int = _number(0, 0)  # held-out answers that `train` prints step by step


@dataclass
class Config(_Settings):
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
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def flatten(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """{"train": {"seed": 0}} as {"train.seed": 0}."""
    return {
        f"{section}.{name}": value
        for section, settings in sections.items()
        for name, value in settings.items()
    }


def validate(config: Config) -> None:
    """Raises `UserError` for the first value of the wrong type or out of range."""
    for key, value in flatten(dataclasses.asdict(config)).items():
        check_value(key, value)
    model, train = config.model, config.train
    if model.layers and model.kind not in ("encoder_decoder", "bert_decoder"):
        raise UserError(
            f"The backbone sets the layers of model.kind={model.kind}. Unset model.layers."
        )
    if train.init_from is not None and not config.model.pretrained:
        raise UserError("train.init_from contradicts model.pretrained=false. Unset one of them.")


def check_value(key: str, value: Any, name: str | None = None) -> None:
    """Checks `value` as the setting `key`, which the message calls `name`."""
    kind, optional = _type_of(key)
    if value is None and optional:
        return
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            cure = suggest(str(value), typing.get_args(kind))
            raise UserError(f"{name or key} cannot be {value!r}. {cure}")
        return
    accepted = (int, float) if kind is float else kind
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UserError(f"{name or key} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    if "range" in _FIELDS[key].metadata:
        low, high = _FIELDS[key].metadata["range"]
        if not (low <= value <= high and math.isfinite(value)):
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
    section, name = key.split(".")
    setattr(getattr(config, section), name, value)


def _type_of(key: str) -> tuple[Any, bool]:
    """The setting's type, and whether it may be unset."""
    annotation: Any = _FIELDS[key].type
    if isinstance(annotation, types.UnionType):
        return typing.get_args(annotation)[0], True
    return annotation, False


def _unknown_key(key: str) -> UserError:
    same_name = [known for known in _FIELDS if known.endswith("." + key.rpartition(".")[2])]
    return UserError(f"Unknown config key {key}. {suggest(key, same_name or _FIELDS)}")
