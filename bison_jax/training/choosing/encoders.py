"""The encoder that `model.name=auto` stands for, and whether texts are read letter by letter."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bison_jax.codec import Codec
from bison_jax.config import AUTO, BERT_BASE, Config, with_values
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.runtime import devices, hosts
from bison_jax.tasks import TASKS
from bison_jax.text import fit, pieces
from bison_jax.text.codes import token_of
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.training.choosing import resolving
from bison_jax.training.running import optimizer

_log = logging.getLogger(__name__)


class Encoder(NamedTuple):
    name: str
    width: int
    layers: int
    slot_layers: int

    def operations(self, source: float, target: float) -> float:
        """To train on one example with so many tokens. A layer has 12 x width² weights."""
        return 72 * self.width**2 * (self.layers * source + self.slot_layers * target)


SMALLEST, _MINI = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
_POLYGLOT = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MODERN = "answerdotai/ModernBERT-base"
LADDERS = {  # from the cheapest up
    "English": (
        Encoder(SMALLEST, 128, 2, 2),
        Encoder(_MINI, 384, 3, 1),
        Encoder(_MINI, 384, 6, 2),
        Encoder(BERT_BASE, 768, 12, 12),
    ),
    "not English": (
        Encoder(_POLYGLOT, 384, 2, 2),
        Encoder(_POLYGLOT, 384, 6, 2),
        Encoder("FacebookAI/xlm-roberta-base", 768, 12, 12),
    ),
    "long": (Encoder(_MODERN, 768, 2, 2), Encoder(_MODERN, 768, 22, 22)),
}
_SAMPLE = 1000
_USABLE, _OVERHEAD = 0.4, 90  # of the device's peak; and seconds to start, compile and score
_EPOCHS, _FEWEST, _MOST = 10, 5000, 20_000  # what an encoder must be able to see, in examples
# Pretraining helps little with letters, or with targets that have many tokens of their own. There
# a small encoder that sees more examples does better.
_MORE, _OWN_TOKENS, _MOST_WITH_OWN = 5, 8, 500_000
# It helps most where a source is put in other words. There an epoch, within these, is enough.
_FOR_REWORDING, _SENTENCE_WORDS = (3000, 8000), 5
_MANY_EPOCHS, _DROPOUT = 8, 0.1
LEAST_SHARE = 0.2  # of the budget, for the steps, however long the start takes
MOST_EPOCHS = 40  # Beyond them, a model only learns its rows by heart.
# A larger batch has less noise, and shares the optimiser's work among more examples.
_LARGER_BATCHES, _ENOUGH_STEPS = (32, 64), 4000
_BERT_LENGTH = 510
_SHORT_CHARACTERS, _SHORT_WORDS = 48, 3


def is_open(config: Config) -> bool:
    """Whether the encoder is still to be chosen. Elsewhere `auto` is bert-base, or the parent."""
    model, train = config.model, config.train
    is_implied = model.layers or model.revision or train.init_from or train.update
    is_usual = model.kind == "bison" and TASKS[config.data.task].is_of_pairs
    return model.name == AUTO and is_usual and not is_implied


def with_encoder(config: Config, rows: Sequence[Example], codec: Codec) -> Config:
    """The largest that the device can show enough examples within train.minutes.

    The codec is that of the smallest, fitted to the rows.
    """
    model, minutes, in_letters = config.model, config.train.minutes, codec.settings.letters
    tokenizer, sample = codec.tokenizer, sample_of(rows, _SAMPLE)
    texts = [row.source for row in sample], references(sample)
    encoded = codec.source_tokens(texts[0]), codec.target_tokens(*texts)
    whole = rows[:: math.ceil(len(rows) / _SAMPLE)]  # The sample has only the start of a long text.
    shares = _characters(whole) / _characters(sample)
    lengths = np.array([[*map(len, side)] for side in encoded]) * shares + 2
    kind = "English"
    if not (in_letters or fit.of(tokenizer, [*texts[0], *texts[1]]).is_english):
        kind = "not English"
    elif np.percentile(lengths.max(axis=0), 95) > _BERT_LENGTH and not _may_cut(config):
        kind = "long"

    is_one_stream = codec.settings.layout == "stream"
    ladder = [x if is_one_stream else x._replace(slot_layers=2 * x.layers) for x in LADDERS[kind]]
    is_rewording = kind == "English" and not codec.phrases and _rewords(*texts)
    wanted = _enough_examples(len(rows), bool(in_letters), is_rewording, *encoded)
    values: dict[str, object] = {}
    if minutes:
        peak = hosts.on_first(devices.peak_operations)(devices.compute_dtype(model.dtype))
        work = max(60 * minutes - _OVERHEAD, 60 * minutes * LEAST_SHARE) * _USABLE * peak
        seen = {x: work / x.operations(*lengths.mean(axis=1)) for x in ladder}
        fitting = [x for x in ladder if seen[x] >= wanted]
        chosen = (fitting or ladder[:1])[-1]
        reason = f"the largest that can see {wanted:,} examples" if fitting else "the quickest"
        reason += f" in {minutes:g} minutes here"
        values = _for_a_long_run(config, chosen, seen[chosen], len(rows))
    elif devices.platform() == "cpu":
        chosen, reason = ladder[0], "the quickest, as this is a CPU and train.minutes is unset"
    else:
        chosen, reason = ladder[-1], "the largest, as this is an accelerator"
    slot_layers = chosen.slot_layers if chosen.slot_layers < chosen.layers else None
    slot_layers = model.slot_layers or slot_layers
    depth = f"{chosen.layers} layers" + (
        f", the top {slot_layers} for the output" if slot_layers else ""
    )
    what = "" if in_letters else f"The texts are {kind}. "
    _log.info("%sThe encoder is %s with %s: %s.", what, chosen.name, depth, reason)
    values |= {"model.name": chosen.name, "model.layers": chosen.layers}
    return with_values(config, values | {"model.slot_layers": slot_layers})


def _enough_examples(
    rows: int,
    in_letters: bool,
    is_rewording: bool,
    sources: Sequence[list[int]],
    targets: Sequence[list[int]],
) -> int:
    """That an encoder must be able to see."""
    usual = max(_EPOCHS * rows, _FEWEST)
    if in_letters:
        return _MORE * min(usual, _MOST)
    if _uncopied_count(sources, targets) > _OWN_TOKENS * len(targets):
        return min(usual, _MOST_WITH_OWN)
    return int(np.clip(rows, *_FOR_REWORDING)) if is_rewording else min(usual, _MOST)


def _rewords(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """Whether the targets are sentences, and no edits of their sources."""
    words = statistics.median(sum(map(str.isalpha, target.split())) for target in targets)
    return words >= _SENTENCE_WORDS and not pieces.are_edits(sources, targets)


def _for_a_long_run(config: Config, encoder: Encoder, seen: float, rows: int) -> dict[str, object]:
    """The keys that suit a run with the time for so many examples."""
    values: dict[str, object] = {}
    if config.model.dropout == AUTO and seen > _MANY_EPOCHS * rows:
        _log.info("It will see each row many times, so it trains with dropout.")
        values["model.dropout"] = _DROPOUT
    usual, most = resolving.usual_batch_size(rows), min(seen, MOST_EPOCHS * rows) / _ENOUGH_STEPS
    size = max((size for size in _LARGER_BATCHES if size <= most), default=0)
    if size > usual and config.train.batch_size is None and config.train.learning_rate is None:
        _log.info("It has time for many steps, so they have %d examples each.", size)
        rate = optimizer.usual_rate(encoder.width, encoder.layers, config.model.lora_rank)
        values["train.batch_size"] = size
        values["train.learning_rate"] = float(f"{rate * (size / usual) ** 0.5:.2g}")
    return values


def suits_letters(tokenizer: Tokenizer, rows: Sequence[Example]) -> bool:
    """A few words that become a short text, which is neither a copy nor one of a few labels."""
    sample = sample_of(rows, _SAMPLE)
    sources, targets = [row.source for row in sample], references(sample)
    longest = np.percentile([max(len(row.source), len(row.target or "")) for row in sample], 95)
    words = statistics.median(len(source.split()) for source in sources)
    if longest > _SHORT_CHARACTERS or words > _SHORT_WORDS or 2 * len({*targets}) < len(targets):
        return False
    tokens = tokenizer.encode(targets)
    return 2 * _uncopied_count(tokenizer.encode(sources), tokens) > sum(map(len, tokens))


def _uncopied_count(sources: Sequence[list[int]], targets: Sequence[list[int]]) -> int:
    """Of the targets' tokens that their own sources lack."""
    pairs = zip(({*map(token_of, source)} for source in sources), targets, strict=True)
    return sum(token_of(code) not in source for source, target in pairs for code in target)


def _may_cut(config: Config) -> bool:
    data = config.data
    return bool(
        data.max_source_length or data.max_target_length or data.cut not in (None, "nothing")
    )


def _characters(rows: Sequence[Example]) -> np.ndarray:
    return np.array([(len(row.source), len(row.target or "")) for row in rows]).T.clip(1)
