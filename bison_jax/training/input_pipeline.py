"""From a run's config and examples to all that training needs, apart from weights."""

import copy
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from etils import epath

from bison_jax.config import Config, DataConfig, ModelConfig, TrainConfig
from bison_jax.data import shapes
from bison_jax.data.batches import Batches, Padded, pad
from bison_jax.data.examples import Example, references
from bison_jax.decoding import guessing, strategies
from bison_jax.errors import UserError
from bison_jax.inference.request import make_options, unhonoured
from bison_jax.inference.saved_model import SavedModel, find_model
from bison_jax.inference.spec import ModelSpec, Settings, read_spec
from bison_jax.kinds import KINDS
from bison_jax.method.placeholders import teaches_every_token
from bison_jax.method.vocabulary import Vocabulary
from bison_jax.models import hub
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime import devices
from bison_jax.tasks import TASKS
from bison_jax.tasks.splits import Splits
from bison_jax.text import fields, fit, spelling
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.training import optimizer
from bison_jax.training.corpus import Corpus, Framed, tokenize
from bison_jax.training.used_rows import UsedRows

_log = logging.getLogger(__name__)
_SPELLING_SAMPLE = 20_000  # pairs
_GUIDE_AREA = 30_000_000  # pairs x source tokens x target tokens
_FIT_SAMPLE = 1000
_SAMPLED_CHARACTERS = 3000  # of each text


class Split(NamedTuple):
    corpus: Corpus
    sources: Framed
    targets: Framed


class Start(NamedTuple):
    """What a run begins from."""

    folder: epath.Path  # of the backbone, or of the parent
    spec: ModelSpec
    parent: SavedModel | None  # that of train.init_from

    def params(self, config: Config) -> Params:
        if self.parent:
            params = self.parent.spec().network.load_params(self.folder)
            if self.parent.settings.answers != self.spec.settings.answers:
                params.pop("decisions", None)
            return self.spec.network.completed(params, config.train.seed)
        pretrained = self.folder if config.model.pretrained else None
        return self.spec.network.fresh_params(pretrained, config.train.seed)


class Inputs(NamedTuple):
    config: Config  # with the lengths filled in
    start: Start
    spec: ModelSpec  # with those lengths, and the spelling of the targets
    splits: dict[str, Split]
    batches: Batches
    used: UsedRows | None  # where the vocabulary is cut


def prepare(config: Config, data: Splits, with_weights: bool, buckets: int | None = None) -> Inputs:
    """Also logs what the model will not see of the data. A resumed run gives its `buckets`."""
    config, start = copy.deepcopy(config), starting_point(config, with_weights)
    network, tokenizer = start.spec.network, start.spec.tokenizer
    strategies.resolve(config.decode.strategy)  # A typo shows before the wait for the tokens.
    sample = _spread(data["train"], _FIT_SAMPLE)
    texts = [text for row in sample for text in (row.source, row.target or "")]
    if complaint := fit.complaint(tokenizer, texts):
        _log.warning("%s", complaint)

    learnt = learn_spelling(tokenizer, data["train"], start.spec.spelling)
    spec, positions = replace(start.spec, spelling=learnt), network.config.positions
    corpus = {split: tokenize(rows, spec) for split, rows in data.items()}
    keeps_all = spec.settings.exact_text and spec.settings.layout == "block"
    _fill_in_lengths(config.data, corpus["train"], positions, 100 if keeps_all else 99.5)
    rank = config.model.lora_rank
    config.train.learning_rate = optimizer.learning_rate(config.train, network.config, rank)
    settings = Settings.of(config)
    spec = replace(spec, settings=settings)
    for warning in unhonoured(spec, make_options(spec, config.decode.strategy)):
        _log.warning("%s", warning)

    framed = {split: _frame(texts, spec) for split, texts in corpus.items()}
    for split, (_, sources, targets) in framed.items():
        _log.info(
            f"{TASKS[settings.task].title} {split}: {len(sources)} rows; "
            f"{sources.cut} sources cut to {settings.max_source_length} tokens, "
            f"{targets.cut} targets cut to {settings.max_target_length}."
        )
    if settings.vocabulary == "targets":
        spec = spec.with_vocabulary(_needed_tokens(spec, framed["train"], start.parent))
    if network.verifies_drafts:
        spec = replace(spec, guide=learn_guide(framed["train"].sources, framed["train"].targets))
    block_size = network.slots_per_block(settings.max_target_length)
    batches = Batches(
        framed["train"].sources,
        framed["train"].targets,
        batch_size=config.train.batch_size,
        source_limit=settings.max_source_length,
        slot_count=settings.max_target_length,
        seed=config.train.seed,
        block_size=block_size,
        length_step=devices.length_step(devices.platform()),
        positions=positions,
        by_target=teaches_every_token(config.placeholders, block_size),
        choices=_choices(spec, data["train"]),
        bucket_count=buckets or bucket_count(config.train, len(data["train"]), network.config),
    )
    return Inputs(config, start, spec, framed, batches, _used_rows(spec, corpus["train"]))


def bucket_count(train: TrainConfig, rows: int, encoder: TransformerConfig) -> int:
    seen = train.steps * train.batch_size if train.steps else train.epochs * rows
    return shapes.bucket_count(seen, encoder.layers, encoder.width)


def _choices(spec: ModelSpec, train: list[Example]) -> np.ndarray | None:
    if (choices := spec.choices(references(train))) is None:
        return None
    answers = spec.settings.answers
    written, *counts = np.bincount(choices, minlength=1 + len(answers))
    listed = ", ".join(f"{n} {answer!r}" for answer, n in zip(answers, counts, strict=True))
    _log.info("Of the training targets, %d are to be written; the others are %s.", written, listed)
    for answer in itertools.compress(answers, np.equal(counts, 0)):
        _log.warning("No training target is %r, which model.decisions names.", answer)
    return choices


def _needed_tokens(spec: ModelSpec, train: Split, parent: SavedModel | None) -> Vocabulary:
    """Those of the targets that cannot be copied, and all that the parent could write."""
    inherited, needed = parent.spec().vocabulary if parent else (), {spec.tokenizer.special.sep}
    if inherited is None:
        return None
    for source, target in zip(train.sources, train.targets, strict=True):
        needed |= set(target).difference(source * spec.settings.pointer)
    if not TASKS[spec.settings.task].writes_unknown:
        needed.discard(spec.tokenizer.unknown)
    return tuple(sorted(needed.union(inherited)))


def _used_rows(spec: ModelSpec, train: Corpus) -> UsedRows | None:
    if spec.vocabulary is None:
        return None
    labels = fields.label_ids(spec.tokenizer, spec.settings.labels)
    parts = [np.array([*spec.vocabulary, *spec.tokenizer.special, *labels])]
    parts += [column.distinct() for column in train]
    used, size = np.unique(np.concatenate(parts)), spec.network.config.vocab_size
    _log.info(f"Of {size} tokens, the head has {len(spec.vocabulary)} and {len(used)} are trained.")
    return UsedRows(used)


def learn_guide(sources: Sequence[list[int]], targets: Sequence[list[int]]) -> guessing.Entries:
    """From pairs all over the file. Long ones take more time, so fewer of them are read."""

    def sample(most: int) -> list[Padded[np.ndarray]]:
        rows = range(0, len(sources), math.ceil(len(sources) / most))
        columns = [[column[row] for row in rows] for column in (sources, targets)]
        return [pad(column, len(rows), max(map(len, column))) for column in columns]

    area = math.prod(column.ids.shape[1] for column in sample(100))
    return guessing.learn(*sample(min(max(_GUIDE_AREA // area, 100), _SPELLING_SAMPLE)))


def learn_spelling(
    tokenizer: Tokenizer, rows: Sequence[Example], parent: spelling.Spelling
) -> spelling.Spelling:
    if tokenizer.keeps_spelling:
        return parent
    sample = _spread(rows, _SPELLING_SAMPLE)

    def pairs() -> Iterator[tuple[list[spelling.Word], list[spelling.Word]]]:
        # In parts, since the words of all long sources at once would not fit in memory.
        for part in (sample[start : start + 500] for start in range(0, len(sample), 500)):
            sources = tokenizer.words([row.source for row in part])
            yield from zip(sources, tokenizer.words(references(part)), strict=True)

    return spelling.learn(pairs(), parent)


def starting_point(config: Config, with_weights: bool) -> Start:
    model, settings, kind = config.model, Settings.of(config), KINDS[config.model.kind]
    if config.train.init_from is None:
        name = kind.usual_backbone if model.name == ModelConfig.name else model.name
        with_weights &= model.pretrained and kind.is_pretrained
        folder = hub.local_folder(name, with_weights, model.revision)
        return Start(folder, read_spec(folder, settings, model, None), None)
    parent = find_model(config.train.init_from)
    was = parent.settings
    if was.kind != model.kind:
        raise UserError(
            f"train.init_from is of the kind {was.kind}. Add --config.model.kind={was.kind}."
        )
    if was.layout != settings.layout:
        _log.warning(
            f"{config.train.init_from} was trained in the {was.layout} layout, and this run is in "
            f"the {model.layout} one. To keep it, add --config.model.layout={was.layout}."
        )
    elif was.layout == "block" and was.block_size != settings.block_size:
        _log.warning(
            f"{config.train.init_from} was trained in blocks of {was.block_size}. To keep them, "
            f"add --config.model.block_size={was.block_size}."
        )
    spec = read_spec(parent.folder, settings, model, parent.spelling())
    return Start(parent.folder, spec, parent)


def _fill_in_lengths(data: DataConfig, train: Corpus, positions: int, percentile: float) -> None:
    """Where every slot costs time in every example, T gives up the longest targets.

    The source limit costs nothing where it is not reached, so it leaves room for longer ones.
    """
    if data.max_target_length is None:
        needed = np.percentile(train.targets.lengths, percentile, method="higher") + 1
        room = positions - (data.max_source_length or positions // 2)
        data.max_target_length = max(min(8 * math.ceil(needed / 8), room), 2)
    if data.max_source_length is None:
        wanted = max(1.25 * train.sources.lengths.max() + 2, 64)
        room = positions - data.max_target_length
        data.max_source_length = max(min(16 * math.ceil(wanted / 16), room), 3)


def _frame(corpus: Corpus, spec: ModelSpec) -> Split:
    settings, tokenizer = spec.settings, spec.tokenizer
    keep_end, close_cut = settings.keeps_source_end, TASKS[settings.task].close_cut_targets
    sources = Framed(corpus.sources, tokenizer.as_source, settings.max_source_length, keep_end)
    targets = Framed(corpus.targets, tokenizer.as_target, settings.max_target_length, close_cut)
    return Split(corpus, sources, targets)


def _spread(rows: Sequence[Example], most: int) -> list[Example]:
    """Rows from all over the file, without the tails of long texts."""
    return [
        Example(row.source[:_SAMPLED_CHARACTERS], (row.target or "")[:_SAMPLED_CHARACTERS])
        for row in rows[:: math.ceil(len(rows) / most)]
    ]
