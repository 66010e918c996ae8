"""Names the runs behind the paper's tables, and gives their configs at each scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bison_jax.config import Config, override
from bison_jax.errors import UserError, suggest
from bison_jax.training import configs

DATA_SETS = {"sharc": "ShARC", "dd": "DailyDialog"}  # their titles, by their shipped configs

ConfigValues = Mapping[str, Any]  # by keys such as "train.epochs"

_FROM_SCRATCH = {"train.epochs": 50, "train.schedule": "inverse_sqrt", "train.learning_rate": 0.1}
# Each model of the paper is its data set's config with these values.
VARIANTS: dict[str, ConfigValues] = {
    "bison": {},
    "random": {"model.pretrained": False, "train.epochs": 40},
    "encoder_decoder": {"model.kind": "encoder_decoder", **_FROM_SCRATCH},
    "bert_decoder": {"model.kind": "bert_decoder", **_FROM_SCRATCH},
    "rnn": {"model.kind": "rnn", "train.epochs": 20, "train.learning_rate": 1e-3},
    "gpt2": {"model.kind": "gpt2", "train.learning_rate": 5e-5},  # The paper gives no rate.
}


class SweepPoint(NamedTuple):
    """Says how training hides tokens, at one point of the sweep over placeholder strategies."""

    strategy: str
    mean: float
    std: float = 0.6  # Only the Gaussian strategy uses it.


PAPERS_POINT = SweepPoint("gaussian", 0.5, 0.6)


class Run(NamedTuple):
    """Identifies one training run. Several tables may share it."""

    data: str  # a key of DATA_SETS
    variant: str = "bison"  # a key of VARIANTS
    seed: int = 0
    point: SweepPoint = PAPERS_POINT

    @property
    def name(self) -> str:
        """Returns the name of the run's folder, such as dd_gpt2_seed0 or sharc_bernoulli_0.7."""
        if self.point == PAPERS_POINT:
            return f"{self.data}_{self.variant}_seed{self.seed}"
        name = f"{self.data}_{self.point.strategy}_{self.point.mean}"
        if self.point.strategy == "gaussian":
            name += f"_{self.point.std}"
        return name


@dataclass(frozen=True)
class Scale:
    """Says how large the models are, and how long and how often they are trained."""

    summary: str
    seeds: int  # where the paper has three
    sweep: tuple[SweepPoint, ...]
    # The values to change, by scope. A scope names some runs: "config" names all, and the others
    # are a data set, a variant, or both, as in "dd_gpt2".
    changes: Mapping[str, ConfigValues] = field(default_factory=dict)


def _papers_sweep() -> tuple[SweepPoint, ...]:
    points = [SweepPoint("bernoulli", mean) for mean in (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)]
    for mean in (0.4, 0.5, 0.6):
        points += [SweepPoint("gaussian", mean, std) for std in (0.3, 0.6, 0.9)]
    return tuple(points)


_SMALL_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
_SMALL_DECODER = {"model.layers": 2, "train.learning_rate": 0.15}
_DD_FROM_SCRATCH = {"train.schedule": "linear", "train.learning_rate": 1e-3}
SCALES = {
    "paper": Scale(
        "the paper's models, epochs and seeds",
        seeds=3,
        sweep=_papers_sweep(),
    ),
    "cpu": Scale(
        "the 2-layer BERT, decoders of its size and distilgpt2, in short runs, with one seed",
        seeds=1,
        sweep=(
            SweepPoint("bernoulli", 0.5),
            SweepPoint("bernoulli", 0.7),
            SweepPoint("gaussian", 0.5, 0.3),
            PAPERS_POINT,
        ),
        changes={
            "config": {"model.name": _SMALL_ENCODER, "train.learning_rate": 1e-3},
            "sharc": {"train.steps": 900, "train.eval_every": 300},
            # Its score is mostly recall, which takes many epochs, so each epoch is made cheap.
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
        sweep=(SweepPoint("bernoulli", 0.7), PAPERS_POINT),
        changes={
            "config": {
                "model.name": _SMALL_ENCODER,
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
    """Returns the run's config at this scale.

    `overrides` are the user's, such as ("dd.train.steps", "100"), and win over the scale's values.
    Within each of the two, the narrower scope wins.
    """
    from bison_jax.training.choosing.checks import validate  # `--help` need not wait for JAX.

    config = configs.read(run.data)
    values: dict[str, Any] = {
        "train.seed": run.seed,
        "placeholders.strategy": run.point.strategy,
        "placeholders.mean": run.point.mean,
        "placeholders.std": run.point.std,
        **VARIANTS[run.variant],
    }
    scopes = ("config", run.data, run.variant, f"{run.data}_{run.variant}")  # the widest first
    for scope in scopes:
        values.update(scale.changes.get(scope, {}))
    for scope in scopes:
        values.update(_overrides_in_scope(overrides, scope, run))
    for key, value in values.items():
        override(config, key, str(value))
    validate(config)
    return config


def _overrides_in_scope(
    overrides: Sequence[tuple[str, str]], scope: str, run: Run
) -> dict[str, str]:
    # No BERT can stand in for GPT-2, so only a scope that names GPT-2 can change its model.
    may_set_model_name = run.variant != "gpt2" or "gpt2" in scope
    values = {}
    for flag, value in overrides:
        flag_scope, _, key = flag.partition(".")
        if flag_scope == scope and (key != "model.name" or may_set_model_name):
            values[key] = value
    return values


def check_overrides(overrides: Sequence[tuple[str, str]]) -> None:
    """Raises if an override has an unknown scope or key, or a value that the key cannot take."""
    scopes = ["config", *DATA_SETS, *VARIANTS]
    for data in DATA_SETS:
        scopes += [f"{data}_{variant}" for variant in VARIANTS]
    for flag, value in overrides:
        scope, _, key = flag.partition(".")
        if scope not in scopes:
            raise UserError(f"--{flag} names no runs. {suggest(scope, scopes)}")
        if key == "train.seed":
            raise UserError(f"--{flag} would give all seeds one value. Leave it out.")
        override(Config(), key, value)
