"""Scoring a model on a run's held-out splits, and showing how it does."""

import dataclasses
import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from bison_jax.config import Config, PlaceholdersConfig
from bison_jax.data.batches import Batch, pad
from bison_jax.data.examples import Group, references
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.generation import Generation, with_references
from bison_jax.inference.model import Model
from bison_jax.method.network import Network
from bison_jax.method.passes import Keys
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts, runner
from bison_jax.runtime.log import printable
from bison_jax.scoring.bleu import cleaned
from bison_jax.scoring.overlap import is_exact
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.tasks.splits import Splits, is_in_training
from bison_jax.training.judging import selection
from bison_jax.training.running import memory

_log = logging.getLogger(__name__)
T = TypeVar("T")
_SAMPLES = 3
_LOSS_PAIRS = 1024  # of a larger dev set, spread evenly
_TOKENS_A_PASS = 2048


class HeldOut(NamedTuple):
    groups: list[Group]
    is_in_training: list[bool]

    def first(self, count: int | None) -> "HeldOut":
        return HeldOut(self.groups[:count], self.is_in_training[:count])

    def scored(self, each: Sequence[T]) -> list[T]:
        """Of one thing for each example. Training rows count only where there are no others."""
        novel = [x for x, is_seen in zip(each, self.is_in_training, strict=True) if not is_seen]
        return novel or list(each)


def held_out_of(config: Config, data: Splits, version: int) -> dict[str, HeldOut]:
    """The examples to score, by split. A run that began before format 4 scores all, as it did."""
    task, limit = TASKS[config.data.task], config.data.eval_limit
    train = data["train"] if task.is_of_pairs and version >= 4 else []
    grouped = {x: task.group(data[x])[:limit] for x in data if x != "train" and limit != 0}
    return {x: HeldOut(groups, is_in_training(groups, train)) for x, groups in grouped.items()}


def score(
    model: Model, config: Config, split: str, held_out: HeldOut, step: int
) -> tuple[Scores, str, Model]:
    """The scores, the predictions as JSON Lines, and the model, which dev calibrates."""
    task, groups = TASKS[config.data.task], held_out.groups
    strategy = config.decode.strategy if len(model.strategies) > 1 else "left_to_right"

    def generate(sources: Sequence[str]) -> list[Generation]:
        decoder = model.decoder(strategy)
        if model.settings.layout == "stream":
            decoder = dataclasses.replace(
                decoder, plan=dataclasses.replace(decoder.plan, is_frugal=True)
            )
        return list(model.attempts(sources, decoder, progress=True))

    with memory.explained(memory.DECODING_ADVICE):
        generations = hosts.shared_out(generate, [group[0].source for group in groups])
        if split == "dev":
            model, generations = _calibrated(model, generations, held_out)
        lines, groups = with_references(generations, groups), held_out.scored(groups)
        loss = dev_loss(model, config.placeholders, groups) if split == "dev" else {}
    outputs = [generation.text for generation in held_out.scored(generations)]
    scores = task.score(outputs, groups) | loss
    scores |= selection.own_score(selection.name_of(config), outputs, groups)
    counts = {
        "in_training": sum(held_out.is_in_training),
        "errors": sum(each.error is not None for each in generations),  # scored as empty
        "unfinished": sum(not (each.finished or each.error) for each in generations),
    }
    scores |= {name: count for name, count in counts.items() if count}
    shown = ", ".join(f"{k} {v}" for k, v in scores.items() if not isinstance(v, str))
    for age, is_new in (("old", False), ("new", True)) if config.train.update else ():
        if own := [i for i, group in enumerate(groups) if group[0].is_new == is_new]:
            scores[age] = task.score([outputs[i] for i in own], [groups[i] for i in own])
    _log.info("Step %d, %s %s: %s", step, task.title, split, shown)
    if split == "dev":
        _log.info("%s", _samples(outputs, groups))
    return scores, lines, model


def _calibrated(
    model: Model, generations: list[Generation], dev: HeldOut
) -> tuple[Model, list[Generation]]:
    """By the outputs that were written in one piece, for sources that it has not seen."""
    examples = zip(generations, dev.groups, dev.is_in_training, strict=True)
    fitted = [
        (x, group) for x, group, seen in examples if x.finished and x.pieces == 1 and not seen
    ]
    outputs, golds = cleaned([x.text for x, _ in fitted], [references(x) for _, x in fitted])
    is_right = list(map(is_exact, outputs, golds))
    calibration = Calibration.of([x.score for x, _ in fitted], is_right)

    def judged(each: Generation) -> Generation:
        if not calibration or each.pieces != 1:
            return dataclasses.replace(each, p_correct=None)
        p_correct = calibration.p_correct([each.score]) if each.finished else 0.0
        return dataclasses.replace(each, p_correct=p_correct)

    return dataclasses.replace(model, calibration=calibration), list(map(judged, generations))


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
