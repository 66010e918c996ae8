"""Scoring a model on a run's held-out splits, and showing how it does."""

import dataclasses
import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bison_jax.config import Config, PlaceholdersConfig
from bison_jax.data.batches import Batch, pad
from bison_jax.data.examples import Group, references
from bison_jax.inference.generation import Generation, with_references
from bison_jax.inference.model import Model
from bison_jax.method.network import Network
from bison_jax.method.passes import Keys
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts, runner
from bison_jax.runtime.log import printable
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.tasks.splits import Splits
from bison_jax.training import memory, selection

_log = logging.getLogger(__name__)
_SAMPLES = 3
_LOSS_PAIRS = 1024  # of a larger dev set, spread evenly
_TOKENS_A_PASS = 2048


def held_out_of(config: Config, data: Splits) -> dict[str, list[Group]]:
    """The examples to score, by split."""
    task, limit = TASKS[config.data.task], config.data.eval_limit
    return {x: task.group(data[x])[:limit] for x in data if x != "train" and limit != 0}


def score(
    model: Model, config: Config, split: str, groups: list[Group], step: int
) -> tuple[Scores, str]:
    """The scores, and the predictions as JSON Lines."""
    task = TASKS[config.data.task]

    def generate(sources: Sequence[str]) -> list[Generation]:
        return list(model.attempts(sources, model.decoder(config.decode.strategy), progress=True))

    with memory.explained(memory.DECODING_ADVICE):
        generations = hosts.shared_out(generate, [group[0].source for group in groups])
        loss = dev_loss(model, config.placeholders, groups) if split == "dev" else {}
    outputs = [generation.text for generation in generations]
    scores = task.score(outputs, groups) | loss
    scores |= selection.own_score(selection.name_of(config), outputs, groups)
    counts = {
        "too_long": sum(each.error is not None for each in generations),  # scored as empty
        "unfinished": sum(not (each.finished or each.error) for each in generations),
    }
    scores |= {name: count for name, count in counts.items() if count}
    shown = ", ".join(f"{k} {v}" for k, v in scores.items() if not isinstance(v, str))
    _log.info("Step %d, %s %s: %s", step, task.title, split, shown)
    if split == "dev":
        _log.info("%s", _samples(outputs, groups))
    return scores, with_references(generations, groups)


def dev_loss(model: Model, placeholders: PlaceholdersConfig, groups: Sequence[Group]) -> Scores:
    """The training loss, without dropout and with the same placeholders each time.

    It is the mean over the tokens that the model can write. The others are counted.
    """
    codec, rows = model.codec, [row for group in groups for row in group]
    rows = rows[:: math.ceil(len(rows) / _LOSS_PAIRS)]
    texts, slot_count = [row.source for row in rows], model.settings.max_target_length
    sources = [each.ids for each in codec.encode_sources(texts)]
    targets = [codec.as_target(ids).ids for ids in codec.encode_targets(texts, references(rows))]
    count, width = len(rows), max(map(len, sources))
    if model.network.verifies_drafts:  # No slot sees a later one.
        slot_count = max(map(len, targets))
    whole = Batch(pad(sources, count, width), pad(targets, count, slot_count), np.arange(count))
    at_once = min(count, max(1, _TOKENS_A_PASS // (width + slot_count)))
    static = (model.network, dataclasses.astuple(placeholders))

    def sums(own: Sequence[int]) -> list[Any]:
        """`hosts.shared_out` wants a result for each item, so the items are the hosts."""
        batch = jax.tree.map(lambda x: x[own[0] :: hosts.count()], whole)
        if not len(batch.places):
            return [(0.0, 0)]
        found = runner.run_in_batches(runner.Call(_loss, static, (model.params,), batch), at_once)
        return [(found.total.sum(), found.tokens.sum())]

    total, tokens = np.sum(hosts.shared_out(sums, range(hosts.count())), axis=0)
    scores: Scores = {"loss": round(float(total / max(tokens, 1)), 4)}
    unwritable = sum(map(len, map(codec.unwritable, sources, targets)))
    return scores | ({"unwritable_tokens": unwritable} if unwritable else {})


def _loss(network: Network, placeholders: tuple, params: Params, batch: Batch[Array]) -> Any:
    keys = Keys(jax.random.key(0), None)
    loss = network.loss(params, batch, keys, PlaceholdersConfig(*placeholders))
    return jax.tree.map(lambda x: x[None], loss)


def _samples(outputs: Sequence[str], groups: Sequence[Group]) -> str:
    """The same few each time, so that one can watch them improve."""
    lines = []
    for i in sorted({len(groups) * number // _SAMPLES for number in range(_SAMPLES)}):
        texts = {"source": groups[i][0].source, "output": outputs[i]}
        for name, text in (texts | {"wanted": references(groups[i])[0]}).items():
            line = textwrap.wrap(text[:1000], 160, max_lines=1, placeholder=" ...")
            lines.append(printable(f"{'-' if name == 'source' else ' '} {name}  {''.join(line)}"))
    return "\n".join(lines)
