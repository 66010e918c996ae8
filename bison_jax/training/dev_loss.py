"""The training loss on the dev set, without dropout and with the same placeholders each time."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from bison_jax.config import Config, PlaceholdersConfig
from bison_jax.data.batches import Batch, pad
from bison_jax.data.examples import Group, references
from bison_jax.inference.spec import ModelSpec
from bison_jax.method.loss import Keys, Loss
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, hosts
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS

_MOST_PAIRS = 1024  # of a larger dev set, spread evenly
_TOKENS_A_PASS = 2048


class DevLoss:
    def __init__(self, config: Config, spec: ModelSpec, groups: Sequence[Group]) -> None:
        rows = [row for group in groups for row in group]
        rows = rows[:: -(-len(rows) // _MOST_PAIRS)]
        tokenizer, slot_count = spec.tokenizer, spec.settings.max_target_length
        close_cut = TASKS[spec.settings.task].close_cut_targets
        sources = [each.ids for each in spec.encode_sources([row.source for row in rows])]
        encoded = spec.encode_targets([row.source for row in rows], references(rows))
        targets = [tokenizer.as_target(ids, slot_count, close_cut).ids for ids in encoded]
        self._unwritable = sum(map(spec.unwritable_count, sources, targets))

        width, count = max(map(len, sources)), devices.device_count()
        size = min(len(rows), max(1, _TOKENS_A_PASS // (width + slot_count)))
        total = len(rows) + -len(rows) % (size * count)
        whole = Batch(pad(sources, total, width), pad(targets, total, slot_count), np.arange(total))
        if (choices := spec.choices(references(rows))) is not None:
            whole = whole._replace(choices=np.resize(choices, total))
        self._batches = [
            jax.tree.map(lambda x, i=i: x.reshape(-1, count, size, *x.shape[1:])[i], whole)
            for i in range(total // (size * count))
        ]
        self._loss = _compiled(spec, config.placeholders)

    def __call__(self, params: Params) -> Scores:
        """The mean over the tokens that the model can write, and a count of the others."""

        def sums(batches: Sequence[Batch]) -> list[np.ndarray]:
            return [np.sum(jax.device_get(self._loss(params, each)), axis=1) for each in batches]

        total, tokens = np.sum(hosts.shared_out(sums, self._batches), axis=0)
        scores: Scores = {"loss": round(float(total / max(tokens, 1)), 4)}
        return scores | ({"unwritable_tokens": self._unwritable} if self._unwritable else {})


def _compiled(spec: ModelSpec, placeholders: PlaceholdersConfig) -> Callable[..., Loss]:
    special = spec.tokenizer.special
    loss = functools.partial(spec.network.loss, special=special, placeholders=placeholders)

    def without_dropout(params: Params, batch: Batch[Array]) -> Loss:
        return loss(params, batch, Keys(jax.random.key(0), None))

    return devices.map_devices(without_dropout)
