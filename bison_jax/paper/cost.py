"""The cost of a run is estimated from a sample of its data."""

import math
from typing import NamedTuple

import numpy as np

from bison_jax.config import Config
from bison_jax.data.examples import Example, references
from bison_jax.training.choosing.facts import this_machine
from bison_jax.training.choosing.steps import usual_batch_size
from bison_jax.training.running import arithmetic
from bison_jax.training.running.preparing import starting_point

_SAMPLE_ROWS = 500


class Cost(NamedTuple):
    steps: int
    parameters: int
    operations: float  # floating-point, of training alone


def of(config: Config, train: list[Example]) -> Cost:
    model = starting_point(config).model
    sample = train[:: math.ceil(len(train) / _SAMPLE_ROWS)]

    def mean_length(texts: list[str], limit: int | None) -> float:
        lengths = [
            len(ids) + 2 for ids in model.codec.tokenizer.encode(texts)
        ]  # with [CLS] and [SEP]
        return float(np.minimum(lengths, limit or math.inf).mean())

    sources = mean_length([row.source for row in sample], config.data.max_source_length)
    targets = mean_length(references(sample), config.data.max_target_length)
    slots = config.data.max_target_length or targets
    batch_size = config.train.batch_size or usual_batch_size(len(train), this_machine(config))
    work = arithmetic.work(model.network, examples=1, sources=sources, targets=targets, slots=slots)
    steps = config.train.steps or config.train.epochs * math.ceil(len(train) / batch_size)
    operations = steps * batch_size * work.operations
    return Cost(steps, arithmetic.weight_count(model.network), operations)
