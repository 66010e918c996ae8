"""A model is scored on the held-out splits of its run, and dev also calibrates it."""

import dataclasses
import functools
import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from bison_jax import formats
from bison_jax.codec import Codec
from bison_jax.config import Config, PlaceholdersConfig
from bison_jax.data.batches import Batch, pad
from bison_jax.data.examples import Group, references
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.generation import Generation, json_lines_with_references
from bison_jax.inference.model import Model
from bison_jax.method.network import Network
from bison_jax.method.passes import Keys
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts, runner
from bison_jax.runtime.log import printable
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.tasks.splits import Splits, is_in_training
from bison_jax.training.choosing.recipe import score_name
from bison_jax.training.judging import calibrating, selection
from bison_jax.training.running import memory

_log = logging.getLogger(__name__)
T = TypeVar("T")
_Column = list[list[int]]  # the ids of many texts

_ALWAYS_LOGGED = ("exact_match", "loss", "errors", "unfinished")
_LOGGED_SAMPLES = 3
_LOGGED_WIDTH = 160
_MAX_PAIRS_FOR_LOSS = 1024  # of a larger dev set, spread evenly
_TOKENS_PER_PASS = 2048


class HeldOut(NamedTuple):
    """These are the examples of dev or of test."""

    groups: list[Group]
    is_in_training: list[bool]

    def first(self, count: int | None) -> "HeldOut":
        return HeldOut(self.groups[:count], self.is_in_training[:count])

    def scored(self, items: Sequence[T]) -> list[T]:
        """Takes an item for each example, and returns those that count toward the scores.

        Examples that are training rows count only where there are no others.
        """
        return self.unseen(items) or list(items)

    def unseen(self, items: Sequence[T]) -> list[T]:
        """Returns the items of the examples that are no training rows."""
        pairs = zip(items, self.is_in_training, strict=True)
        return [item for item, is_seen in pairs if not is_seen]


def held_out_of(
    config: Config, data: Splits, rules: formats.RowRules = formats.ROW_RULES
) -> dict[str, HeldOut]:
    """Returns the examples to score, by split."""
    task = TASKS[config.data.task]
    limit = config.data.eval_limit
    train = data["train"] if task.is_of_pairs and rules.skips_training_rows else []
    held_out = {}
    for split, rows in data.items():
        if split != "train" and limit != 0:
            groups = task.group(rows)[:limit]
            held_out[split] = HeldOut(groups, is_in_training(groups, train))
    return held_out


def score(
    model: Model, config: Config, split: str, held_out: HeldOut, step: int
) -> tuple[Scores, str, Model]:
    """Returns the scores, the predictions as JSON Lines, and the model, which dev calibrates."""
    loss = {}
    with memory.advice_if_exhausted(memory.DECODING_ADVICE):
        by_strategy = generate(model, config, held_out)
        if split == "dev":
            loss = dev_loss(model, config.placeholders, held_out.scored(held_out.groups))
    strategy, picking = pick_strategy(by_strategy, config, held_out)
    generations = by_strategy[strategy]
    if picking:
        model = model.with_strategy(strategy)
    if split == "dev":
        confidence = calibrating.confidence_from(
            held_out.unseen(generations), held_out.unseen(held_out.groups)
        )
        model = dataclasses.replace(model, confidence=confidence)
        generations = [generation.with_chances(confidence) for generation in generations]
    scores = scores_of_outputs(generations, config, held_out, loss | picking)
    _log_scores(scores, config, f"Step {step}, {TASKS[config.data.task].title} {split}")
    if split == "dev" and not is_plain(config):
        outputs = [generation.text for generation in held_out.scored(generations)]
        _log.info("%s", _samples(outputs, held_out.scored(held_out.groups)))
    return scores, json_lines_with_references(generations, held_out.groups), model


def pick_strategy(
    by_strategy: dict[str, list[Generation]], config: Config, held_out: HeldOut
) -> tuple[str, Scores]:
    """Returns the best strategy, the first among equals. If it had rivals, the scores say so."""
    if len(by_strategy) == 1:
        return next(iter(by_strategy)), {}
    values: dict[str, float] = {}
    for strategy, generations in by_strategy.items():
        scores = scores_of_outputs(generations, config, held_out, loss={})
        # The loss is the same for all, so the task's own score stands in for it.
        name = score_name(config)
        values[strategy] = scores[name if name in scores else TASKS[config.data.task].selection]
    best = max(values, key=lambda strategy: values[strategy])
    return best, {"strategy": best, "strategies": values}


def scores_of_outputs(
    generations: list[Generation], config: Config, held_out: HeldOut, loss: Scores
) -> Scores:
    groups = held_out.scored(held_out.groups)
    outputs = [generation.text for generation in held_out.scored(generations)]
    scores = TASKS[config.data.task].score(outputs, groups) | loss
    scores |= selection.custom_score(score_name(config), outputs, groups)
    scores |= _counts(generations, held_out)
    if config.train.update:
        scores |= _old_and_new_scores(config, outputs, groups)
    return scores


def is_plain(config: Config) -> bool:
    """Tells whether a run is one of `train FILE` or `fit`, whose log is to fit a screen."""
    return TASKS[config.data.task].is_of_pairs and config.train.minutes is not None


def _log_scores(scores: Scores, config: Config, title: str) -> None:
    names = [name for name, value in scores.items() if not isinstance(value, (str, dict))]
    if is_plain(config):
        names = [name for name in names if name in (score_name(config), *_ALWAYS_LOGGED)]
    _log.info("%s: %s", title, ", ".join(f"{name} {scores[name]}" for name in names))


def programs(model: Model, config: Config, split: str, held_out: HeldOut) -> list[runner.Call]:
    """Returns calls of the programs that `score` will need, but for those of second tries.

    The model needs no weights.
    """
    model = dataclasses.replace(model, params=runner.as_if_placed(model.network.shapes))
    sources = [group[0].source for group in held_out.groups[hosts.index() :: hosts.count()]]
    lengths = [len(encoded.ids) for encoded in model.codec.encode_sources(sources)]
    calls = []
    for decoder in decoders_for(model, config).values():
        calls += decoder.empty_calls(decoder.plan.chunks(lengths))
    if split == "dev":
        pairs = _pairs_for_loss(model.codec, held_out.scored(held_out.groups))
        calls += _loss_calls(model, config.placeholders, *pairs)[:1]
    return calls


def decoders_for(model: Model, config: Config) -> dict[str, Decoder]:
    """Returns a decoder for each of the config's strategies."""
    # A parent may be unable to follow the strategies of its child.
    names = config.decode.strategies if len(model.strategies) > 1 else ["left_to_right"]
    return {name: model.decoder(name).with_plan(prefers_few_programs=True) for name in names}


def decoder_for(model: Model, config: Config) -> Decoder:
    return next(iter(decoders_for(model, config).values()))


def generate(model: Model, config: Config, held_out: HeldOut) -> dict[str, list[Generation]]:
    """Returns the generations by each of the config's strategies."""

    def generate_share(decoder: Decoder, sources: Sequence[str]) -> list[Generation]:
        return list(model.attempts(sources, decoder, progress=True))

    sources = [group[0].source for group in held_out.groups]
    return {
        strategy: hosts.distribute(functools.partial(generate_share, decoder), sources)
        for strategy, decoder in decoders_for(model, config).items()
    }


def _counts(generations: list[Generation], held_out: HeldOut) -> Scores:
    """Counts the examples that are out of the ordinary. An error is scored as an empty output."""
    errors = sum(generation.error is not None for generation in generations)
    unfinished = sum(not (generation.finished or generation.error) for generation in generations)
    in_training = sum(held_out.is_in_training)
    counts = {"in_training": in_training, "errors": errors, "unfinished": unfinished}
    return {name: count for name, count in counts.items() if count}


def _old_and_new_scores(config: Config, outputs: list[str], groups: list[Group]) -> Scores:
    """Scores an update apart on its parent's examples and on its own."""
    task = TASKS[config.data.task]
    scores = {}
    for name, is_new in (("old", False), ("new", True)):
        indices = [index for index, group in enumerate(groups) if group[0].is_new == is_new]
        if indices:
            scores[name] = task.score([outputs[i] for i in indices], [groups[i] for i in indices])
    return scores


def dev_loss(model: Model, placeholders: PlaceholdersConfig, groups: Sequence[Group]) -> Scores:
    """Returns the training loss, without dropout and with the same placeholders each time.

    It is the mean over the tokens that the model can write. The others are counted.
    """
    sources, targets = _pairs_for_loss(model.codec, groups)

    def sums_of_host(_: Sequence[int]) -> list[Any]:
        losses = runner.run(_loss_calls(model, placeholders, sources, targets))
        total = sum(loss.total.sum() for loss in losses)
        return [(total, sum(loss.tokens.sum() for loss in losses))]

    # `distribute` gives each host some of the items, so here each gets one.
    total, tokens = np.sum(hosts.distribute(sums_of_host, range(hosts.count())), axis=0)
    scores: Scores = {"loss": round(float(total / max(tokens, 1)), 4)}
    pairs = zip(sources, targets, strict=True)
    unwritable = sum(len(model.codec.unwritable(source, target)) for source, target in pairs)
    if unwritable:
        scores["unwritable_tokens"] = unwritable
    return scores


def _pairs_for_loss(codec: Codec, groups: Sequence[Group]) -> tuple[_Column, _Column]:
    rows = [row for group in groups for row in group]
    rows = rows[:: math.ceil(len(rows) / _MAX_PAIRS_FOR_LOSS)]
    texts = [row.source for row in rows]
    sources = [encoded.ids for encoded in codec.encode_sources(texts)]
    targets = [codec.as_target(ids).ids for ids in codec.encode_targets(texts, references(rows))]
    return sources, targets


def _loss_calls(
    model: Model, placeholders: PlaceholdersConfig, sources: _Column, targets: _Column
) -> list[runner.Call]:
    """Returns the calls that sum the loss over this host's share of the pairs."""
    count = len(sources)
    width = max(len(ids) for ids in sources)
    slot_count = model.settings.max_target_length
    if model.network.uncovers_token_by_token:  # No slot sees a later one.
        slot_count = max(len(ids) for ids in targets)
    batch = Batch(pad(sources, count, width), pad(targets, count, slot_count), np.arange(count))
    share = jax.tree.map(lambda array: array[hosts.index() :: hosts.count()], batch)
    static = (model.network, dataclasses.astuple(placeholders))
    rows_per_pass = min(count, max(1, _TOKENS_PER_PASS // (width + slot_count)))
    return runner.in_batches(runner.Call(_loss, static, (model.params,), share), rows_per_pass)


def _loss(network: Network, placeholders: tuple, params: Params, batch: Batch[Array]) -> Any:
    keys = Keys(jax.random.key(0), None)
    loss = network.loss(params, batch, keys, PlaceholdersConfig(*placeholders))
    return jax.tree.map(lambda total: total[None], loss)


def _samples(outputs: Sequence[str], groups: Sequence[Group]) -> str:
    """Shows the same few examples each time, so that one can watch them improve."""
    indices = {len(groups) * number // _LOGGED_SAMPLES for number in range(_LOGGED_SAMPLES)}
    lines = []
    for index in sorted(indices):
        lines.append(_sample_line("- source", groups[index][0].source))
        lines.append(_sample_line("  output", outputs[index]))
        lines.append(_sample_line("  wanted", references(groups[index])[0]))
    return "\n".join(lines)


def _sample_line(label: str, text: str) -> str:
    wrapped = textwrap.wrap(text[:1000], _LOGGED_WIDTH, max_lines=1, placeholder=" ...")
    return printable(f"{label}  {''.join(wrapped)}")
