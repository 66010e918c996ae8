"""The runs behind the paper's tables, and their configs at each scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bison_jax.config import Config, override
from bison_jax.errors import UserError, suggest
from bison_jax.training import configs

DATA = {"sharc": "ShARC", "dd": "DailyDialog"}  # the shipped configs

Changes = Mapping[str, Any]  # by config key

_FROM_SCRATCH = {"train.epochs": 50, "train.schedule": "inverse_sqrt", "train.learning_rate": 0.1}
VARIANTS: dict[str, Changes] = {
    "bison": {},
    "random": {"model.pretrained": False, "train.epochs": 40},
    "encoder_decoder": {"model.kind": "encoder_decoder", **_FROM_SCRATCH},
    "bert_decoder": {"model.kind": "bert_decoder", **_FROM_SCRATCH},
    "rnn": {"model.kind": "rnn", "train.epochs": 20, "train.learning_rate": 1e-3},
    "gpt2": {"model.kind": "gpt2", "train.learning_rate": 5e-5},  # The paper gives no rate.
}


class Point(NamedTuple):
    """Of the sweep over placeholder strategies."""

    strategy: str
    mean: float
    std: float = 0.6


PAPERS_POINT = Point("gaussian", 0.5, 0.6)


class Run(NamedTuple):
    data: str
    variant: str = "bison"
    seed: int = 0
    point: Point = PAPERS_POINT

    @property
    def name(self) -> str:
        if self.point == PAPERS_POINT:
            return f"{self.data}_{self.variant}_seed{self.seed}"
        strategy, mean, std = self.point
        name = f"{self.data}_{strategy}_{mean}"
        return f"{name}_{std}" if strategy == "gaussian" else name


@dataclass(frozen=True)
class Scale:
    summary: str
    seeds: int  # where the paper has three
    sweep: tuple[Point, ...]
    # For the runs that a name fits: "config" all, or a data set, a variant, or both as "dd_gpt2".
    changes: Mapping[str, Changes] = field(default_factory=dict)


_SMALL = "google/bert_uncased_L-2_H-128_A-2"
_SMALL_DECODER = {"model.layers": 2, "train.learning_rate": 0.15}
_DD_FROM_SCRATCH = {"train.schedule": "linear", "train.learning_rate": 1e-3}
SCALES = {
    "paper": Scale(
        "the paper's models, epochs and seeds",
        seeds=3,
        sweep=(
            *(Point("bernoulli", tenths / 10) for tenths in range(2, 9)),
            *(Point("gaussian", mean, std) for mean in (0.4, 0.5, 0.6) for std in (0.3, 0.6, 0.9)),
        ),
    ),
    "cpu": Scale(
        "the 2-layer BERT, decoders of its size and distilgpt2, in short runs, with one seed",
        seeds=1,
        sweep=(
            Point("bernoulli", 0.5),
            Point("bernoulli", 0.7),
            Point("gaussian", 0.5, 0.3),
            PAPERS_POINT,
        ),
        changes={
            "config": {"model.name": _SMALL, "train.learning_rate": 1e-3},
            "sharc": {"train.steps": 900, "train.eval_every": 300},
            # Its score is mostly recall, which takes many epochs. So each is made cheap.
            "dd": {
                "data.max_source_length": 24,
                "data.max_target_length": 32,
                "model.vocabulary": "targets",
                "model.dropout": 0.0,
                "train.freeze_rare": False,
                "train.batch_size": 32,
                "train.learning_rate": 2e-3,
                "train.steps": 6960,  # twenty epochs
                "train.eval_every": 3480,
            },
            "encoder_decoder": _SMALL_DECODER,
            "bert_decoder": _SMALL_DECODER,
            "rnn": {"train.learning_rate": 3e-3},
            "gpt2": {
                "model.name": "distilbert/distilgpt2",
                "train.learning_rate": 1e-4,
                "train.steps": 100,
            },
            # From random weights BiSon needs far more steps, so they are made cheaper.
            # Sources that are cut to one length also keep each slot at one position.
            "sharc_random": {
                "train.learning_rate": 5e-4,
                "model.vocabulary": "targets",
                "data.max_target_length": 24,
                "train.steps": 3700,
                "train.eval_every": 3700,
                "data.max_source_length": 32,
                "data.keep_source": "end",
            },
            "dd_random": _DD_FROM_SCRATCH,
            "dd_encoder_decoder": _DD_FROM_SCRATCH,
            "dd_bert_decoder": _DD_FROM_SCRATCH,
        },
    ),
    "smoke": Scale(
        "two steps on synthetic data, to show that every path runs; the numbers mean nothing",
        seeds=1,
        sweep=(Point("bernoulli", 0.7), PAPERS_POINT),
        changes={
            "config": {
                "model.name": _SMALL,
                "data.task": "demo",
                "data.max_source_length": 16,
                "data.max_target_length": 8,
                "data.eval_limit": 4,
                "train.steps": 2,
                "train.batch_size": 4,
            },
            "dd": {"data.task": "demo_dialogue"},
            "encoder_decoder": {"model.layers": 1},
            "bert_decoder": {"model.layers": 1},
            "gpt2": {"model.name": "distilbert/distilgpt2"},
        },
    ),
}


def config_of(run: Run, scale: Scale, overrides: Sequence[tuple[str, str]]) -> Config:
    """`overrides` are the user's, as ("dd.train.steps", "100"). The narrower name wins."""
    config = configs.read(run.data)
    point = {f"placeholders.{name}": value for name, value in run.point._asdict().items()}
    names = ("config", run.data, run.variant, f"{run.data}_{run.variant}")
    settings = {"train.seed": run.seed, **point, **VARIANTS[run.variant]}
    for name in names:
        settings |= scale.changes.get(name, {})
    for name in names:
        for flag, value in overrides:
            given, _, key = flag.partition(".")
            # No BERT can stand in for GPT-2.
            if given == name and (
                key != "model.name" or ("gpt2" in name) == (run.variant == "gpt2")
            ):
                settings[key] = value
    for key, value in settings.items():
        override(config, key, str(value))
    configs.validate(config)
    return config


def check_overrides(overrides: Sequence[tuple[str, str]]) -> None:
    known = ["config", *DATA, *VARIANTS, *(f"{data}_{name}" for data in DATA for name in VARIANTS)]
    for flag, value in overrides:
        name, _, key = flag.partition(".")
        if name not in known:
            raise UserError(f"--{flag} names no runs. {suggest(name, known)}")
        if key == "train.seed":
            raise UserError(f"--{flag} would give all seeds one value. Leave it out.")
        override(Config(), key, value)
