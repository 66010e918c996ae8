"""From a run's config and examples to its model and its batches."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from bison_jax import formats
from bison_jax.codec import Codec, answers
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.config import AUTO, BERT_BASE, FREE_KEYS, Config, ModelConfig, with_values
from bison_jax.data import buckets
from bison_jax.data.batches import Batches, Padded, pad
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.decoding import guessing, strategies
from bison_jax.errors import UserError
from bison_jax.inference.assembly import assemble, check_lengths
from bison_jax.inference.demand import demand_for
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import SavedModel, find_model
from bison_jax.method.heads import decide
from bison_jax.method.network import network_class
from bison_jax.method.placeholders import teaches_every_token
from bison_jax.models import hub
from bison_jax.models.layers import Params
from bison_jax.runtime import devices
from bison_jax.settings import Settings
from bison_jax.tasks.splits import Splits
from bison_jax.text import fit, records
from bison_jax.training.choosing import encoders as choosing
from bison_jax.training.choosing import resolving
from bison_jax.training.running import vocabulary
from bison_jax.training.running.corpus import Corpus, FramedCorpus, framed, tokenize
from bison_jax.training.running.trainable import Trainable

_log = logging.getLogger(__name__)
_GUIDE_AREA, _GUIDE_PAIRS = 30_000_000, 20_000  # The area is pairs x source x target tokens.
_FIT_SAMPLE = 1000
_NEW_SHARE, _MOST_REPEATS = 0.2, 50


class Start(NamedTuple):
    """What a run begins from."""

    config: Config  # with the keys that need no data worked out
    folder: epath.Path  # of the backbone, or of the parent. It may lack the weights.
    model: Model  # without weights
    parent: SavedModel | None  # that of train.init_from

    def params(self, config: Config) -> Params:
        """Those that it has, and random ones for the rest."""
        return self.model.network.completed(self.given_params(config), config.train.seed)

    def given_params(self, config: Config) -> Params:
        network, params = self.model.network, {}
        if self.parent:
            parent = self.parent.without_weights()
            params = parent.network.load_params(self.folder)
            if parent.codec.answers != self.model.codec.answers:
                params.pop(decide.NAME, None)
        elif config.model.pretrained and network.is_pretrained:
            chosen = self.config.model
            folder = hub.local_folder(_backbone_name(chosen), True, chosen.revision)
            params = network.pretrained_params(folder)
        return params


class Begun(NamedTuple):
    """What a run worked out when it began, and keeps whatever the rules are by now."""

    values: Mapping[str, Any] = {}  # of the keys that it was not given
    bucket_count: int | None = None
    version: int = formats.VERSION  # the format, which decides how rows are held out

    def applied_to(self, config: Config) -> Config:
        free = {key: value for key, value in self.values.items() if key in FREE_KEYS}
        fixed = {key: value for key, value in self.values.items() if key not in free}
        return resolving.where_unset(with_values(config, fixed), free)


class Prepared(NamedTuple):
    config: Config  # resolved
    start: Start
    model: Model  # without weights
    splits: dict[str, FramedCorpus]
    batches: Batches
    trainable: Trainable
    version: int


def prepare(config: Config, data: Splits, begun: Begun | None = None) -> Prepared:
    """Also logs what the model will not see of the data."""
    begun, rows = begun or Begun(), data["train"]
    config = begun.applied_to(config)
    strategies.resolve(config.decode.strategy)  # A typo shows before the wait for the tokens.
    if is_open := choosing.is_open(config):
        smallest = starting_point(with_values(config, {"model.name": choosing.SMALLEST}))
        config = choosing.with_encoder(config, rows, _fitted_codec(smallest, rows)[1])
    start = starting_point(config)
    (config, codec), parent = _fitted_codec(start, rows), start.parent
    _log_codec(codec, rows, may_complain=not is_open)
    corpora = {split: tokenize(each, codec) for split, each in data.items()}
    config = resolving.from_the_data(
        config, start.model, corpora["train"], parent.settings if parent else None
    )
    codec = replace(codec, settings=start.model.network.effective_settings(Settings.of(config)))
    check_lengths(codec.settings, codec.positions)
    rare = vocabulary.rare_tokens(codec, corpora["train"]) if config.train.freeze_rare else None
    if codec.settings.vocabulary == "targets":
        head = vocabulary.of_head(codec, corpora, rare)
        if parent:  # All that it could write can still be written.
            head.update(parent.without_weights().codec.vocabulary or range(codec.size))
        codec = codec.with_vocabulary(head)
        corpora["train"] = corpora["train"].writable(codec)
    fitting = resolving.rows_that_fit(codec, corpora["train"])
    train = corpora["train"] = corpora["train"].only(fitting)
    codec = replace(codec, statistics=_statistics(codec, rows, train, parent))
    splits = {split: framed(corpus, codec) for split, corpus in corpora.items()}
    _log_counts(codec, splits, rows)

    model = start.model.with_codec(codec)
    if begun.bucket_count is None:  # A strategy that it cannot follow is refused before it begins.
        demand_for(model, config.decode.strategy)
    if model.network.verifies_drafts:
        model = replace(model, guide=learn_guide(splits["train"].sources, splits["train"].targets))
    mixed = train.only(_with_repeats(np.array([rows[row].is_new for row in fitting])))
    batches = _batches(config, model, framed(mixed, codec), begun.bucket_count)
    trainable = Trainable.of(config, model.network, vocabulary.used_tokens(codec, train), rare)
    return Prepared(
        config, start._replace(model=model), model, splits, batches, trainable, begun.version
    )


def _fitted_codec(start: Start, rows: list[Example]) -> tuple[Config, Codec]:
    """And the config, which by now says whether there are letters and phrases."""
    config, codec = start.config, start.model.codec
    is_open = codec.has_forms and config.model.layout == "stream" and codec.task.is_of_pairs
    in_letters = is_open and choosing.suits_letters(codec.tokenizer, rows)
    usual = {"data.letters": in_letters, "data.phrases": None if is_open else False}
    config = resolving.where_unset(config, usual)
    settings = start.model.network.effective_settings(Settings.of(config))
    codec = replace(codec, settings=settings).fit(rows)
    if config.data.phrases is None:
        tried = replace(codec, settings=replace(settings, phrases=True)).fit(rows)
        codec = tried if tried.phrase_saving(rows) >= 0.2 else codec
    return resolving.where_unset(config, {"data.phrases": bool(codec.phrases)}), codec


def _log_codec(codec: Codec, rows: list[Example], may_complain: bool) -> None:
    texts = [text or "" for row in sample_of(rows, _FIT_SAMPLE) for text in row[:2]]
    if codec.settings.letters:
        _log.info("Each letter is a token, which suits short texts from which little is copied.")
    elif may_complain and (complaint := fit.complaint(codec.tokenizer, texts)):
        _log.warning("%s", complaint)
    if codec.phrases:
        _log.info(
            "The targets have fixed parts, so %d phrases are one token each.", len(codec.phrases)
        )


def _with_repeats(is_new: np.ndarray) -> np.ndarray:
    """The rows of an epoch. An update's few new ones would else be lost among the old."""
    times = np.clip(_NEW_SHARE * len(is_new) // max(is_new.sum(), 1), 1, _MOST_REPEATS)
    return np.repeat(np.arange(len(is_new)), np.where(is_new, int(times), 1))


def _statistics(
    codec: Codec, rows: list[Example], train: Corpus, parent: SavedModel | None
) -> DataStatistics:
    is_one_text = codec.task.is_of_pairs and len(codec.settings.source_columns) == 1
    keys = records.keys_of(references(rows)) if codec.has_forms and not codec.answers else None
    may_split = is_one_text and not codec.answers and keys is None
    statistics = DataStatistics.of(rows, (column.lengths for column in train), may_split)
    if statistics.split_above:
        _log.info(
            "The targets follow their sources piece by piece, so a source of more than "
            f"{statistics.split_above} characters will be split at the ends of lines and sentences."
        )
    if keys is None:
        return statistics
    _log.info("The targets are JSON, so an output that is not will be tried again, or refused.")
    earlier = parent.statistics.json_keys if parent and keys else None
    known = () if earlier == () else tuple(sorted({*keys, *(earlier or ())}))
    return replace(statistics, json_keys=known)


def _backbone_name(chosen: ModelConfig) -> str:
    is_usual = chosen.name in (AUTO, BERT_BASE)
    return network_class(chosen.kind).usual_backbone if is_usual else chosen.name


def starting_point(config: Config) -> Start:
    name = config.train.init_from or config.train.update
    parent = None if name is None else find_model(name)
    config = resolving.before_the_data(config, parent.settings if parent else None)
    chosen, settings = config.model, Settings.of(config)
    if parent and parent.settings.kind != chosen.kind:
        kind = parent.settings.kind
        raise UserError(f"train.init_from is of the kind {kind}. Add --config.model.kind={kind}.")
    if parent:
        folder = parent.folder
    else:
        if chosen.name == AUTO:
            config = with_values(config, {"model.name": BERT_BASE})
        folder = hub.local_folder(_backbone_name(chosen), False, chosen.revision)
        # So the run reads the same files again, whatever the hub has by then.
        revision = chosen.revision or hub.commit_of(_backbone_name(chosen), folder)
        config = with_values(config, {"model.revision": revision})
    return Start(
        config, folder, assemble(folder, settings, chosen, is_trained=bool(parent)), parent
    )


def learn_guide(sources: Sequence[list[int]], targets: Sequence[list[int]]) -> guessing.Entries:
    """From pairs all over the file. Long ones take more time, so fewer of them are read."""

    def sample(most: int) -> list[Padded[np.ndarray]]:
        rows = range(0, len(sources), math.ceil(len(sources) / most))
        columns = [[column[row] for row in rows] for column in (sources, targets)]
        return [pad(column, len(rows), max(map(len, column))) for column in columns]

    area = math.prod(column.ids.shape[1] for column in sample(100))
    return guessing.learn(*sample(min(max(_GUIDE_AREA // area, 100), _GUIDE_PAIRS)))


def _batches(
    config: Config, model: Model, train: FramedCorpus, bucket_count: int | None
) -> Batches:
    run, settings, encoder = config.train, model.settings, model.network.config
    block_size = model.network.slots_per_block(settings.max_target_length)
    assert run.batch_size
    seen = run.steps * run.batch_size if run.steps else run.epochs * len(train.sources)
    if run.minutes:
        bucket_count = bucket_count or buckets.count_within(60 * run.minutes)
    is_fixed = None
    if model.codec.answers:
        is_fixed = np.array([answers.choice_of(ids) != answers.WRITE for ids in train.targets])
    return Batches(
        train.sources,
        train.targets,
        batch_size=run.batch_size,
        source_limit=settings.max_source_length,
        slot_count=settings.max_target_length,
        seed=run.seed,
        block_size=block_size,
        length_step=devices.length_step(devices.platform()),
        positions=encoder.positions,
        by_target=teaches_every_token(config.placeholders, block_size),
        is_fixed=is_fixed,
        slot_cost=model.network.slot_depth / encoder.layers
        if settings.layout == "stream"
        else None,
        bucket_count=bucket_count or buckets.bucket_count(seen, encoder.layers, encoder.width),
        source_dropout=config.data.source_dropout,
    )


def _log_counts(codec: Codec, splits: dict[str, FramedCorpus], train: list[Example]) -> None:
    for split, (_, sources, targets) in splits.items():
        settings, line = codec.settings, f"{codec.task.title} {split}: {len(sources)} rows"
        if settings.cuts_sources:
            line += f"; {sources.cut} sources cut to {settings.max_source_length} tokens"
        if settings.cuts_targets:
            line += f"; {targets.cut} targets cut to {settings.max_target_length}"
        _log.info("%s.", line)
    if not codec.answers:
        return
    choices = answers.choices(codec.answers, references(train))
    counts = {answer: choices.count(number) for number, answer in enumerate(codec.answers, 1)}
    written, listed = (
        choices.count(answers.WRITE),
        ", ".join(f"{n} {x!r}" for x, n in counts.items()),
    )
    _log.info("Of the training targets, %d are to be written; the others are %s.", written, listed)
    for answer, count in counts.items():
        if not count:
            _log.warning("No training target is %r, which model.decisions names.", answer)
