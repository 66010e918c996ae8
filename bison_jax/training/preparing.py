"""From a run's config and examples to its model and its batches."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from bison_jax.codec import Codec, answers
from bison_jax.config import Config, ModelConfig, values_of, with_values
from bison_jax.data import buckets
from bison_jax.data.batches import Batches, Padded, pad
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.decoding import guessing, strategies
from bison_jax.errors import UserError
from bison_jax.inference.assembly import assemble, check_lengths
from bison_jax.inference.demand import demand_for, unhonoured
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
from bison_jax.text import fit
from bison_jax.training import optimizer
from bison_jax.training.corpus import Corpus, FramedCorpus, framed, tokenize

_log = logging.getLogger(__name__)
_GUIDE_AREA, _GUIDE_PAIRS = 30_000_000, 20_000  # The area is pairs x source x target tokens.
_FIT_SAMPLE = 1000


class Start(NamedTuple):
    """What a run begins from."""

    folder: epath.Path  # of the backbone, or of the parent. It may lack the weights.
    model: Model  # without weights
    parent: SavedModel | None  # that of train.init_from

    def params(self, config: Config) -> Params:
        """Those that it has, and random ones for the rest."""
        network, params = self.model.network, {}
        if self.parent:
            parent = self.parent.without_weights()
            params = parent.network.load_params(self.folder)
            if parent.codec.answers != self.model.codec.answers:
                params.pop(decide.NAME, None)
        elif config.model.pretrained and network.is_pretrained:
            folder = hub.local_folder(_backbone_name(config.model), True, config.model.revision)
            params = network.pretrained_params(folder)
        return network.completed(params, config.train.seed)


class Begun(NamedTuple):
    """What a run worked out when it began, and keeps whatever the rules are by now."""

    values: Mapping[str, Any] = {}  # of the keys that it was not given
    bucket_count: int | None = None


class Prepared(NamedTuple):
    config: Config  # resolved
    start: Start
    model: Model  # without weights
    splits: dict[str, FramedCorpus]
    batches: Batches
    used_tokens: np.ndarray | None  # Where the head is cut, no others get a gradient.


def prepare(config: Config, data: Splits, begun: Begun | None = None) -> Prepared:
    """Also logs what the model will not see of the data."""
    start, begun, rows = starting_point(config), begun or Begun(), data["train"]
    strategies.resolve(config.decode.strategy)  # A typo shows before the wait for the tokens.
    texts = [
        text or "" for row in sample_of(rows, _FIT_SAMPLE) for text in (row.source, row.target)
    ]
    if complaint := fit.complaint(start.model.codec.tokenizer, texts):
        _log.warning("%s", complaint)

    codec = start.model.codec.fit(rows)
    corpora = {split: tokenize(each, codec) for split, each in data.items()}
    config = resolve(with_values(config, begun.values), start.model, corpora)
    codec = replace(codec, settings=start.model.network.heeded(Settings.of(config)))
    check_lengths(codec.settings, codec.positions)
    splits = {split: framed(corpus, codec) for split, corpus in corpora.items()}
    _log_counts(codec, splits, rows)
    if codec.settings.vocabulary == "targets":
        codec = codec.with_vocabulary(_needed_tokens(codec, splits["train"], start.parent))

    model = start.model.with_codec(codec)
    for warning in unhonoured(demand_for(model, config.decode.strategy).plain):
        _log.warning("%s", warning)
    if model.network.verifies_drafts:
        model = replace(model, guide=learn_guide(splits["train"].sources, splits["train"].targets))
    batches = _batches(config, model, splits["train"], begun.bucket_count)
    return Prepared(config, start, model, splits, batches, _used_tokens(codec, corpora["train"]))


def _backbone_name(chosen: ModelConfig) -> str:
    is_usual = chosen.name == ModelConfig.name
    return network_class(chosen.kind).usual_backbone if is_usual else chosen.name


def starting_point(config: Config) -> Start:
    chosen, settings, kind = config.model, Settings.of(config), network_class(config.model.kind)
    if config.train.init_from is None:
        folder = hub.local_folder(_backbone_name(chosen), False, chosen.revision)
        return Start(folder, assemble(folder, settings, chosen, is_trained=False), None)
    parent = find_model(config.train.init_from)
    was, now = parent.settings, kind.heeded(settings)
    if was.kind != now.kind:
        raise UserError(
            f"train.init_from is of the kind {was.kind}. Add --config.model.kind={was.kind}."
        )
    if was.layout != now.layout:
        _log.warning(
            f"{config.train.init_from} was trained in the {was.layout} layout, and this run is in "
            f"the {now.layout} one. To keep it, add --config.model.layout={was.layout}."
        )
    elif was.layout == "block" and was.block_size != now.block_size:
        _log.warning(
            f"{config.train.init_from} was trained in blocks of {was.block_size}. To keep them, "
            f"add --config.model.block_size={was.block_size}."
        )
    return Start(parent.folder, assemble(parent.folder, settings, chosen, is_trained=True), parent)


def resolve(config: Config, model: Model, corpora: dict[str, Corpus]) -> Config:
    """With a value for each unset key that the data or the encoder decides."""
    data, train, positions = config.data, corpora["train"], model.codec.positions
    # Where every slot costs time in every example, T gives up the longest targets.
    keeps_all = model.settings.exact_text and model.settings.layout == "block"
    needed = np.percentile(train.targets.lengths, 100 if keeps_all else 99.5, method="higher") + 1
    room = positions - (data.max_source_length or positions // 2)
    slot_count = data.max_target_length or max(min(8 * math.ceil(needed / 8), room), 2)
    # The source limit costs nothing where it is not reached, so it leaves room for longer ones.
    wanted = max(1.25 * train.sources.lengths.max() + 2, 64)
    usual = {
        "data.max_target_length": slot_count,
        "data.max_source_length": max(min(16 * math.ceil(wanted / 16), positions - slot_count), 3),
        "train.learning_rate": optimizer.usual_rate(model.network.config, config.model.lora_rank),
    }
    given = values_of(config)
    return with_values(config, {key: x for key, x in usual.items() if given[key] is None})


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
    seen = run.steps * run.batch_size if run.steps else run.epochs * len(train.sources)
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
        bucket_count=bucket_count or buckets.bucket_count(seen, encoder.layers, encoder.width),
    )


def _needed_tokens(codec: Codec, train: FramedCorpus, parent: SavedModel | None) -> set[int]:
    """Those of the targets that cannot be copied, and all that the parent could write."""
    needed = {codec.special.sep}
    for source, target in zip(train.sources, train.targets, strict=True):
        needed.update(codec.uncopied(source, target))
    if not codec.task.writes_unknown:
        needed.discard(codec.tokenizer.unknown)
    if parent:
        needed.update(parent.without_weights().codec.vocabulary or range(codec.size))
    return needed


def _used_tokens(codec: Codec, train: Corpus) -> np.ndarray | None:
    if codec.vocabulary is None:
        return None
    always = np.array([*codec.vocabulary, *codec.special, *codec.label_tokens])
    used = np.unique(np.concatenate([always, train.sources.distinct(), train.targets.distinct()]))
    in_head = len(codec.vocabulary)
    _log.info(f"Of {codec.size} tokens, the head has {in_head} and {len(used)} are trained.")
    return used


def _log_counts(codec: Codec, splits: dict[str, FramedCorpus], train: list[Example]) -> None:
    for split, (_, sources, targets) in splits.items():
        _log.info(
            f"{codec.task.title} {split}: {len(sources)} rows; "
            f"{sources.cut} sources cut to {codec.settings.max_source_length} tokens, "
            f"{targets.cut} targets cut to {codec.settings.max_target_length}."
        )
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
