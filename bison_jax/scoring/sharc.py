"""ShARC's official scores: accuracy over four classes, and BLEU on the follow-up questions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bison_jax.runtime.imports import optional
from bison_jax.scoring import bleu
from bison_jax.scoring.tally import References, Scores, Tally

_CLASSES = ("yes", "no", "irrelevant", "more")
# An example's counts: its cell of the confusion matrix, whether it counts for BLEU, its n-grams.
_CELLS = len(_CLASSES) ** 2


def scores(outputs: Sequence[str], references: References) -> Scores:
    counted = tally(outputs, references)
    pairs = {"bleu_pairs": int(counted.counts[:, _CELLS].sum())} if _spacy_tokenizer() else {}
    return {"examples": len(outputs), **counted.scores(), **pairs}


def tally(outputs: Sequence[str], references: References) -> Tally:
    counts = np.zeros((len(outputs), _CELLS + 1 + bleu.COUNTS), np.int64)
    for row, output, (gold,) in zip(counts, outputs, references, strict=True):
        output, gold = _tokenize(output), _tokenize(gold)
        row[len(_CLASSES) * _class_of(gold) + _class_of(output)] = 1
        if output not in _CLASSES and gold not in _CLASSES:
            row[_CELLS:] = [1, *bleu.ngram_counts([output], [[gold]])[0]]
    return Tally(counts, _scores_of)


def confusion(counted: Tally) -> Scores:
    """For each gold class, how often each class was given."""
    rows = _matrix(counted.counts.sum(axis=0)).tolist()
    named = (dict(zip(_CLASSES, row, strict=True)) for row in rows)
    return {"confusion": dict(zip(_CLASSES, named, strict=True))}


def _scores_of(sums: np.ndarray) -> dict[str, float]:
    hits, golds = _matrix(sums).diagonal(), _matrix(sums).sum(axis=1)
    # The official smoothing adds 1 at every order; sacrebleu's leaves the unigrams out.
    smoothed = sums[_CELLS + 1 :] + (sums[_CELLS] > 0) * np.array([1] * 8 + [0, 0])
    return {
        "micro_accuracy": 100 * hits.sum() / golds.sum(),
        "macro_accuracy": 100 * np.mean(hits[golds > 0] / golds[golds > 0]),
        **(bleu.cumulative(smoothed) if _spacy_tokenizer() else {}),
    }


def _matrix(sums: np.ndarray) -> np.ndarray:
    return sums[:_CELLS].reshape(len(_CLASSES), -1)


def _class_of(text: str) -> int:
    return _CLASSES.index(text if text in _CLASSES else "more")


def _tokenize(text: str) -> str:
    split = _spacy_tokenizer() or str.split  # The classes are the same either way.
    return " ".join(str(token).lower() for token in split(text.strip()))


@functools.cache
def _spacy_tokenizer() -> Any:
    spacy = optional("spacy", "ShARC's BLEU")
    return spacy and spacy.blank("en").tokenizer
