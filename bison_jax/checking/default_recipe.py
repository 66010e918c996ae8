"""These checks train the model that `train FILE` makes, and let it write."""

import json
from collections.abc import Iterator

import numpy as np
from etils import epath

from bison_jax.checking import subject
from bison_jax.checking.finding import Finding
from bison_jax.checking.training import losses_of_next
from bison_jax.config import Config, with_values
from bison_jax.data.examples import Example
from bison_jax.runtime import devices, storage
from bison_jax.training.running.preparing import choose_and_prepare
from bison_jax.training.running.trainer import Trainer

_MAX_LAYERS = 2  # The other checks have shown the rest.
_ROWS_PER_DEVICE = 8
_SOURCE_LENGTH = 6
_STEPS = 40
_TOLERANCES = {"float32": 0.01, "bfloat16": 0.5}


def findings(backbone: epath.Path) -> Iterator[Finding]:
    """Its targets are records, which take every part of that model."""
    batch_size = _ROWS_PER_DEVICE * devices.all_device_count()
    rows = [_as_record(row) for row in subject.examples(batch_size, _SOURCE_LENGTH)]
    layers = storage.read_json(backbone / "config.json")["num_hidden_layers"]
    values = {
        "model.name": str(backbone),
        "model.pretrained": False,
        "model.layers": min(layers, _MAX_LAYERS),
        "train.batch_size": batch_size,
        "train.steps": _STEPS,
    }
    run = choose_and_prepare(with_values(Config(), values), {"train": rows})
    network = run.model.network
    trainer = Trainer(run.config, network, run.batches, run.start.initial_params(), run.trainable)
    losses = losses_of_next(trainer, _STEPS)
    ratio = float(losses[-1] / losses[0])
    yield Finding("default recipe, learning", ratio, 0.9, "last loss over first")

    # What it writes must score the same when it is given, which takes another program.
    model = run.model.with_params(trainer.whole_params())
    sources = [row.source for row in rows[:_ROWS_PER_DEVICE]]
    generations = model.generate(sources)
    likelihoods = model.score(sources, [generation.text for generation in generations])
    written = np.array([generation.score for generation in generations], float)
    given = np.array([likelihood.score for likelihood in likelihoods])
    difference = float(np.abs(written - given).max())
    tolerance = _TOLERANCES[network.config.dtype]
    yield Finding("default recipe, tokens", difference, tolerance, "log-probability")


def _as_record(row: Example) -> Example:
    first_word, *_ = row.source.split()
    return Example(row.source, json.dumps({"first": first_word}))
