"""What a run will cost, from a sample of its data."""

import math
from typing import NamedTuple

import jax
import numpy as np

from bison_jax import networks
from bison_jax.blueprint import Settings, read_backbone
from bison_jax.config import Config
from bison_jax.data.examples import Example, references
from bison_jax.models import hub
from bison_jax.training import arithmetic
from bison_jax.training.inputs import backbone_name

_SAMPLE = 500


class Cost(NamedTuple):
    steps: int
    parameters: int
    operations: float  # floating-point, of training alone


def of(config: Config, train: list[Example]) -> Cost:
    settings, folder = Settings.of(config), hub.local_folder(backbone_name(config), False)
    _, network, tokenizer = read_backbone(folder, settings, layers=config.model.layers)
    sample = train[:: math.ceil(len(train) / _SAMPLE)]
    sources, targets = (
        np.mean([min(len(ids) + 2, limit or math.inf) for ids in tokenizer.encode(texts)])
        for texts, limit in (
            ([row.source for row in sample], config.data.max_source_length),
            (references(sample), config.data.max_target_length),
        )
    )
    slots = (config.data.max_target_length or targets) if settings.kind == "bison" else targets
    batch_size = config.train.batch_size
    steps = config.train.steps or config.train.epochs * math.ceil(len(train) / batch_size)
    operations = (
        steps
        * batch_size
        * arithmetic.prices(network).of(float(sources), float(slots), float(targets))
    )
    return Cost(steps, sum(x.size for x in jax.tree.leaves(networks.shapes(network))), operations)
