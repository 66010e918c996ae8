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
from bison_jax.text import fit
from bison_jax.text.tokenizer import Tokenizer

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
_USABLE = 0.25  # of the device's peak, over the whole budget
_EPOCHS, _FEWEST, _MOST = 10, 5000, 20_000  # what an encoder must be able to see, in examples
_FOR_LETTERS = 5  # times as many, since it has to learn them from nothing
_MANY_EPOCHS, _DROPOUT = 8, 0.1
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
    wanted = np.clip(_EPOCHS * len(rows), _FEWEST, _MOST) * (_FOR_LETTERS if in_letters else 1)
    values: dict[str, object] = {}
    if minutes:
        peak = hosts.on_first(devices.peak_operations)(devices.compute_dtype(model.dtype))
        each = 60 * minutes * _USABLE * peak / wanted
        fitting = [x for x in ladder if x.operations(*lengths.mean(axis=1)) <= each]
        chosen = (fitting or ladder[:1])[-1]
        reason = f"the largest that can see {wanted:,} examples" if fitting else "the quickest"
        reason += f" in {minutes:g} minutes here"
        epochs = wanted * each / chosen.operations(*lengths.mean(axis=1)) / len(rows)
        if model.dropout == AUTO and epochs > _MANY_EPOCHS:
            _log.info("It will see each row many times, so it trains with dropout.")
            values["dropout"] = _DROPOUT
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
    values |= {"name": chosen.name, "layers": chosen.layers, "slot_layers": slot_layers}
    return with_values(config, {f"model.{key}": value for key, value in values.items()})


def suits_letters(tokenizer: Tokenizer, rows: Sequence[Example]) -> bool:
    """A few words that become a short text, which is neither a copy nor one of a few labels."""
    sample = sample_of(rows, _SAMPLE)
    sources, targets = [row.source for row in sample], references(sample)
    longest = np.percentile([max(len(row.source), len(row.target or "")) for row in sample], 95)
    words = statistics.median(len(source.split()) for source in sources)
    if longest > _SHORT_CHARACTERS or words > _SHORT_WORDS or 2 * len({*targets}) < len(targets):
        return False
    pairs = zip(map(set, tokenizer.encode(sources)), tokenizer.encode(targets), strict=True)
    is_copied = [token in source for source, target in pairs for token in target]
    return 2 * sum(is_copied) < len(is_copied)


def _may_cut(config: Config) -> bool:
    data = config.data
    return bool(
        data.max_source_length or data.max_target_length or data.cut not in (None, "nothing")
    )


def _characters(rows: Sequence[Example]) -> np.ndarray:
    return np.array([(len(row.source), len(row.target or "")) for row in rows]).T.clip(1)
