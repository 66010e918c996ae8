"""From a run's config and examples to all that training needs, apart from weights."""

import copy
import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from etils import epath

from bison_jax import parallel, saved_model
from bison_jax.baselines import gpt2
from bison_jax.blueprint import Blueprint, Settings, read_backbone
from bison_jax.config import Config, DataConfig, ModelConfig
from bison_jax.data import splits
from bison_jax.data.batches import Batches
from bison_jax.data.examples import Example, references
from bison_jax.decoding import strategies
from bison_jax.errors import UserError
from bison_jax.models import hub
from bison_jax.tasks import TASKS
from bison_jax.text import fit, spelling
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.training import corpus as corpora
from bison_jax.training.corpus import Corpus, Framed

_log = logging.getLogger(__name__)
_SPELLING_SAMPLE = 20_000  # pairs
_FIT_SAMPLE = 1000
_SAMPLED_CHARACTERS = 3000  # of each text


class Split(NamedTuple):
    corpus: Corpus
    sources: Framed
    targets: Framed


@dataclass(frozen=True)
class Inputs:
    config: Config  # with the lengths filled in
    folder: epath.Path  # of the backbone, or of the model to go on from
    blueprint: Blueprint
    splits: dict[str, Split]
    batches: Batches


def prepare(config: Config, data: splits.Splits, with_weights: bool) -> Inputs:
    """Also logs what the model will not see of the data."""
    config, task = copy.deepcopy(config), TASKS[config.data.task]
    folder, parent_spelling = starting_point(config, with_weights)
    backbone = read_backbone(folder, Settings.of(config), config.model.dropout, config.model.layers)
    encoder, tokenizer = backbone.network.config, backbone.tokenizer
    strategies.resolve(config.decode.strategy)  # A typo shows before the wait for the tokens.
    sample = _spread(data["train"], _FIT_SAMPLE)
    texts = [text for row in sample for text in (row.source, row.target or "")]
    if complaint := fit.complaint(tokenizer, texts):
        _log.warning("%s", complaint)

    keep_end = Settings.of(config).keeps_source_end
    corpus = {
        split: corpora.tokenize(rows, tokenizer, encoder.positions, keep_end)
        for split, rows in data.items()
    }
    _fill_in_lengths(config.data, corpus["train"], encoder.positions)
    settings = Settings.of(config)
    learnt = learn_spelling(tokenizer, data["train"], parent_spelling)
    blueprint = Blueprint(backbone, settings, learnt)
    blueprint.strategy(config.decode.strategy)

    framed = {split: _frame(texts, blueprint) for split, texts in corpus.items()}
    for split, (_, sources, targets) in framed.items():
        _log.info(
            "%s %s: %d rows; %d sources cut to %d tokens, %d targets cut to %d.",
            *(task.title, split, len(sources)),
            *(sources.cut, settings.max_source_length, targets.cut, settings.max_target_length),
        )
    batches = Batches(
        framed["train"].sources,
        framed["train"].targets,
        batch_size=config.train.batch_size,
        source_limit=settings.max_source_length,
        slot_count=settings.max_target_length,
        seed=config.train.seed,
        block_size=blueprint.layout.block_size,
        length_step=parallel.length_step(parallel.platform()),
        positions=encoder.positions,
    )
    return Inputs(config, folder, blueprint, framed, batches)


def backbone_name(config: Config) -> str:
    """The default, a BERT, stands for GPT-2 where that is the kind."""
    is_default = config.model.name == ModelConfig.name
    return gpt2.NAME if is_default and config.model.kind == "gpt2" else config.model.name


def learn_spelling(
    tokenizer: Tokenizer, rows: Sequence[Example], parent: spelling.Spelling
) -> spelling.Spelling:
    if tokenizer.keeps_spelling:
        return parent
    sample = _spread(rows, _SPELLING_SAMPLE)
    # In parts, since the words of all long sources at once would not fit in memory.
    parts = (sample[start : start + 500] for start in range(0, len(sample), 500))
    pairs = (
        pair
        for part in parts
        for pair in zip(
            tokenizer.words([row.source for row in part]),
            tokenizer.words(references(part)),
            strict=True,
        )
    )
    return spelling.learn(pairs, parent)


def starting_point(config: Config, with_weights: bool) -> tuple[epath.Path, spelling.Spelling]:
    if config.train.init_from is None:
        with_weights &= config.model.pretrained and config.model.kind != "encoder_decoder"
        return hub.local_folder(backbone_name(config), with_weights), spelling.Spelling()
    folder, parent = saved_model.find_model(config.train.init_from)
    if parent.kind != config.model.kind:
        raise UserError(
            f"train.init_from is of the kind {parent.kind}. Add --config.model.kind={parent.kind}."
        )
    if parent.layout != Settings.of(config).layout:
        _log.warning(
            "%s was trained in the %s layout, and this run is in the %s one. To keep it, add "
            "--config.model.layout=%s.",
            *(config.train.init_from, parent.layout, config.model.layout, parent.layout),
        )
    return folder, saved_model.read_spelling(folder)


def _fill_in_lengths(data: DataConfig, train: Corpus, positions: int) -> None:
    """Every slot costs time in every example, so T gives up the longest targets.

    The source limit costs nothing where it is not reached, so it leaves room for longer ones.
    """
    if data.max_target_length is None:
        needed = np.percentile(train.targets.lengths, 99.5, method="higher") + 1
        room = positions - (data.max_source_length or positions // 2)
        data.max_target_length = max(min(8 * math.ceil(needed / 8), room), 2)
    if data.max_source_length is None:
        wanted = max(1.25 * train.sources.lengths.max() + 2, 64)
        room = positions - data.max_target_length
        data.max_source_length = max(min(16 * math.ceil(wanted / 16), room), 3)


def _frame(corpus: Corpus, blueprint: Blueprint) -> Split:
    settings, tokenizer = blueprint.settings, blueprint.backbone.tokenizer
    as_source = functools.partial(
        tokenizer.as_source, limit=settings.max_source_length, keep_end=settings.keeps_source_end
    )
    as_target = functools.partial(
        tokenizer.as_target,
        limit=settings.max_target_length,
        close_cut=TASKS[settings.task].close_cut_targets,
    )
    return Split(corpus, Framed(corpus.sources, as_source), Framed(corpus.targets, as_target))


def _spread(rows: Sequence[Example], most: int) -> list[Example]:
    """Rows from all over the file, without the tails of long texts."""
    return [
        Example(row.source[:_SAMPLED_CHARACTERS], (row.target or "")[:_SAMPLED_CHARACTERS])
        for row in rows[:: math.ceil(len(rows) / most)]
    ]
