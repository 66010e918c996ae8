"""`prepare` builds what a recipe describes: the codec, the network and the batches.

It chooses nothing, so one recipe can be prepared for several sets of rows.
"""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bison_jax import formats
from bison_jax.codec import Codec, answers
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.config import Config, with_values
from bison_jax.data import swapped_values, varied_rows
from bison_jax.data.batches import Batches
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.decoding import strategies
from bison_jax.errors import UserError
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import SavedModel
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.placeholders import teaches_every_token
from bison_jax.runtime import devices
from bison_jax.tasks.folds import pooled
from bison_jax.tasks.splits import Splits
from bison_jax.text import fit, privacy
from bison_jax.text.json_keys import keys_of
from bison_jax.training.choosing.choose import choose, choose_basics
from bison_jax.training.choosing.facts import gather_facts
from bison_jax.training.choosing.recipe import Recipe
from bison_jax.training.running import vocabulary
from bison_jax.training.running.corpus import Corpus, FramedCorpus, framed, tokenize
from bison_jax.training.running.guide import learn_guide
from bison_jax.training.running.trainable import Trainable
from bison_jax.training.start import Start, find_parent, open_start

_log = logging.getLogger(__name__)

_MAX_SHARE_LEFT_OUT = 0.05  # of the training rows, for being too long
_ROWS_TO_CHECK_THE_TOKENIZER = 1000
# An update's new rows are repeated until they are this share of an epoch.
_SHARE_OF_NEW_ROWS = 0.2
_MAX_REPEATS = 50


class Prepared(NamedTuple):
    recipe: Recipe
    start: Start
    splits: dict[str, FramedCorpus]
    batches: Batches
    trainable: Trainable
    rows_of_batches: np.ndarray  # for each example of the batches, its index in the training rows
    model_labelled: dict[str, int]  # how many rows of all splits each teacher has labelled

    @property
    def config(self) -> Config:
        return self.recipe.config

    @property
    def model(self) -> Model:
        """Returns the model that is to be trained, without weights."""
        return self.start.model

    def with_strategy(self, strategy: str) -> "Prepared":
        """Returns the run as it would be if it had named only this strategy."""
        recipe = replace(
            self.recipe, config=with_values(self.config, {"decode.strategy": strategy})
        )
        start = self.start._replace(model=self.model.with_strategy(strategy))
        return self._replace(recipe=recipe, start=start)


def prepare(recipe: Recipe, data: Splits, parent: SavedModel | None = None) -> Prepared:
    """Builds a run, and logs what the model will not see of the data.

    A caller that has fetched the parent already passes it on.
    """
    config = recipe.config
    rules = formats.row_rules(recipe.began_in_format)
    if config.train.folds:
        data = pooled(data)
    rows = data["train"]
    for strategy in config.decode.strategies:
        strategies.resolve(strategy)  # A typo shows before the wait for the tokens.
    start = open_start(config, parent or find_parent(config))

    # 1. The codec learns its fields, phrases or spelling, and the texts become tokens.
    source_numbers = _source_numbers(rows, rules)
    codec = start.model.codec.fit_to_all(rows, source_numbers)
    _warn_of_an_unsuitable_tokenizer(recipe, codec, rows)
    corpora = {split: tokenize(examples, codec) for split, examples in data.items()}

    # 2. The head is cut to the tokens that the targets need.
    is_rare = None
    if config.train.freeze_rare:
        is_rare = vocabulary.rare_tokens(codec, corpora["train"], source_numbers)
    if codec.settings.vocabulary == "targets":
        outlying = []
        if is_rare is not None and rules.counts_distinct_sources:
            outlying = vocabulary.outlying_rows(codec, corpora["train"], is_rare, source_numbers)
        embeddings = start.pretrained_embeddings() if codec.has_character_pointer else None
        tokens = vocabulary.head_tokens(codec, corpora, is_rare, outlying, embeddings)
        codec = _with_cut_head(codec, tokens, start.parent)
        corpora["train"] = corpora["train"].respelled(codec)

    # 3. Rows that are too long are left out, and the codec notes what the others are like.
    kept_rows = _rows_that_fit(codec, corpora["train"])
    train = corpora["train"].only(kept_rows)
    corpora["train"] = train
    statistics = _statistics(codec, rows, source_numbers, train, start.parent)
    codec = replace(codec, statistics=replace(statistics, has_folds=bool(config.train.folds)))
    splits = {split: framed(corpus, codec) for split, corpus in corpora.items()}
    _log_row_counts(codec, splits)
    _log_fixed_answers(codec, rows)

    # 4. The network is built for that codec.
    model = start.model.with_codec(codec)
    for strategy in config.decode.strategies:
        model.decoder(strategy)  # This refuses a strategy that it cannot follow.
    if model.network.uncovers_token_by_token:
        _, sources, targets = splits["train"]
        guide, guessed_share = learn_guide(sources, targets, source_numbers[kept_rows])
        statistics = replace(codec.statistics, guessed_percent=round(100 * guessed_share))
        model = replace(model, guide=guide, codec=replace(codec, statistics=statistics))

    # 5. The rows are dealt into batches.
    # Rows are new only to a model that knows the old ones.
    is_new = np.array([rows[index].is_new and bool(start.parent) for index in kept_rows])
    in_an_epoch = _rows_of_an_epoch(is_new)
    batches = _batches(recipe, model, framed(train.only(in_an_epoch), codec))
    trainable = Trainable.from_config(
        config, model.network, vocabulary.used_tokens(codec, train), is_rare
    )
    start = start._replace(model=model)
    teachers = Counter(row.labelled_by for of in data.values() for row in of if row.labelled_by)
    return Prepared(recipe, start, splits, batches, trainable, kept_rows[in_an_epoch], teachers)


def choose_and_prepare(config: Config, data: Splits) -> Prepared:
    """Takes a config all the way, for a caller that neither resumes nor keeps to train.minutes."""
    parent = find_parent(config)
    facts = gather_facts(config, data["train"], {}, parent)
    return prepare(choose(config, *facts), data, parent)


def starting_point(config: Config) -> Start:
    """Opens the model that a config starts from, without any data. `auto` is then bert-base."""
    parent = find_parent(config)
    config, _ = choose_basics(config, parent.settings if parent else None)
    return open_start(config, parent)


def _source_numbers(rows: list[Example], rules: formats.RowRules) -> np.ndarray:
    """Returns the numbers by which the rule of text/privacy.py tells the rows' sources apart."""
    if not rules.counts_distinct_sources:
        return np.arange(len(rows))
    return privacy.source_numbers(row.source for row in rows)


def _warn_of_an_unsuitable_tokenizer(recipe: Recipe, codec: Codec, rows: list[Example]) -> None:
    # An encoder that was chosen for these texts came with its layers, and there is no better one.
    if "model.layers" in recipe.chosen or codec.settings.letters:
        return
    texts = []
    for row in sample_of(rows, _ROWS_TO_CHECK_THE_TOKENIZER):
        texts += [row.source, row.target or ""]
    complaint = fit.complaint(codec.tokenizer, texts)
    if complaint:
        _log.warning("%s", complaint)


def _with_cut_head(codec: Codec, tokens: set[int], parent: SavedModel | None) -> Codec:
    if parent:  # All that it could write can still be written.
        tokens = tokens.union(parent.without_weights().codec.vocabulary or range(codec.size))
    return codec.with_vocabulary(tokens)


def _rows_that_fit(codec: Codec, train: Corpus) -> np.ndarray:
    """Returns the indices of the rows that are within the limits, or may be cut to them."""
    settings = codec.settings
    sides = []  # The limits count [CLS] and [SEP], and the lengths do not.
    if not settings.cuts_sources:
        sides.append(("source", train.sources.lengths, settings.max_source_length - 2))
    if not settings.cuts_targets:
        sides.append(("target", train.targets.lengths, settings.max_target_length - 1))

    count = len(train.sources.lengths)
    fits = np.ones(count, bool)
    faults = []
    for side, lengths, limit in sides:
        is_long = lengths > limit
        fits &= ~is_long
        if is_long.any():
            faults.append(
                f"{is_long.sum()} have a {side} of more than {limit} tokens "
                f"(the first is number {is_long.argmax() + 1})"
            )
    finding = f"Of the {count} training rows, {' and '.join(faults)}."
    # A small file may lose one row too, unless that is its only one.
    max_left_out = max(_MAX_SHARE_LEFT_OUT * count, min(count - 1, 1))
    if count - fits.sum() > max_left_out:
        raise UserError(
            f"{finding} Split them into shorter pairs, or choose an encoder with more positions, "
            "such as --config.model.name=answerdotai/ModernBERT-base. To train on what fits of "
            "each, add --config.data.cut=both."
        )
    if faults:
        _log.warning("%s They are left out.", finding)
    return np.flatnonzero(fits)


def _statistics(
    codec: Codec,
    rows: list[Example],
    source_numbers: np.ndarray,
    train: Corpus,
    parent: SavedModel | None,
) -> DataStatistics:
    json_keys = None
    if codec.has_forms and not (codec.answers or codec.field_tokens):
        json_keys = keys_of(references(rows), source_numbers)
    is_one_text = codec.task.is_of_pairs and len(codec.settings.source_columns) == 1
    may_split = is_one_text and not (codec.answers or codec.field_tokens) and json_keys is None
    lengths = (train.sources.lengths, train.targets.lengths)
    statistics = DataStatistics.measure(rows, lengths, may_split)
    if statistics.split_above:
        _log.info(
            "The targets follow their sources piece by piece, so a source of more than "
            f"{statistics.split_above} characters will be split at the ends of lines and sentences."
        )
    if json_keys is None:
        return statistics
    _log.info("The targets are JSON, so an output that is not will be tried again, or refused.")
    parents_keys = parent.statistics.json_keys if parent else None
    return replace(statistics, json_keys=_joined_keys(json_keys, parents_keys))


def _joined_keys(keys: Sequence[str], parents_keys: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the JSON keys that a child allows. An empty tuple allows any key."""
    if parents_keys is None:
        return tuple(sorted(keys))
    if not (keys and parents_keys):
        return ()
    return tuple(sorted(set(keys) | set(parents_keys)))


def _rows_of_an_epoch(is_new: np.ndarray) -> np.ndarray:
    """Returns row indices, with repeats of an update's new rows, which would else be drowned."""
    repeats = _SHARE_OF_NEW_ROWS * len(is_new) // max(is_new.sum(), 1)
    repeats = int(np.clip(repeats, 1, _MAX_REPEATS))
    return np.repeat(np.arange(len(is_new)), np.where(is_new, repeats, 1))


def _batches(recipe: Recipe, model: Model, train: FramedCorpus) -> Batches:
    config = recipe.config
    settings = model.settings
    network = model.network
    assert config.train.batch_size
    block_size = network.slots_per_block(settings.max_target_length)
    layout = LAYOUTS[settings.layout](settings.block_size)
    slot_cost = layout.slot_cost(network.slot_depth / network.config.layers)
    is_fixed = None
    if model.codec.answers:
        is_fixed = np.array([answers.choice_of(ids) != answers.WRITE for ids in train.targets])
    return Batches(
        train.sources,
        train.targets,
        batch_size=config.train.batch_size,
        source_limit=settings.max_source_length,
        slot_count=settings.max_target_length,
        seed=config.train.seed,
        block_size=block_size,
        length_step=devices.length_step(devices.platform(), is_one_stream=slot_cost is not None),
        positions=network.config.positions,
        by_target=teaches_every_token(config.placeholders, block_size),
        is_fixed=is_fixed,
        slot_cost=slot_cost,
        bucket_count=recipe.bucket_count,
        shape_delay=recipe.shape_delay,
        source_dropout=config.data.source_dropout,
        adds_stray_tokens=bool(model.codec.field_tokens),
        make_variation=_variation_for(model.codec) if config.data.varied_rows else None,
    )


def _variation_for(codec: Codec) -> varied_rows.MakeVariation:
    if codec.field_tokens:
        return functools.partial(swapped_values.for_records, first_field=codec.field_tokens[0])
    if codec.settings.letters:
        return varied_rows.for_letters
    return varied_rows.for_edits


def _log_row_counts(codec: Codec, splits: dict[str, FramedCorpus]) -> None:
    settings = codec.settings
    lines = []
    for split, corpus in splits.items():
        line = f"{codec.task.title} {split}: {len(corpus.sources)} rows"
        if settings.cuts_sources:
            line += f"; {corpus.sources.cut} sources cut to {settings.max_source_length} tokens"
        if settings.cuts_targets:
            line += f"; {corpus.targets.cut} targets cut to {settings.max_target_length}"
        lines.append(f"{line}.")
    separator = "\n" if settings.cuts_sources or settings.cuts_targets else " "
    _log.info("%s", separator.join(lines))


def _log_fixed_answers(codec: Codec, rows: list[Example]) -> None:
    if not codec.answers:
        return
    choices = answers.choices(codec.answers, references(rows))
    written = choices.count(answers.WRITE)
    counts = {answer: choices.count(number) for number, answer in enumerate(codec.answers, 1)}
    listed = ", ".join(f"{count} {answer!r}" for answer, count in counts.items())
    _log.info("Of the training targets, %d are to be written; the others are %s.", written, listed)
    for answer, count in counts.items():
        if count == 0:
            _log.warning("No training target is %r, which model.decisions names.", answer)
