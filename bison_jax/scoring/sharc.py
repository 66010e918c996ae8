"""ShARC's official scores: accuracy over four classes, and BLEU on the follow-up questions."""

import collections
import functools
import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bison_jax.data.examples import Example
from bison_jax.runtime.imports import optional
from bison_jax.scoring import bleu
from bison_jax.scoring.tally import References, Scores, Tally

FIXED_ANSWERS = ("yes", "no", "irrelevant")
_CLASSES = (*FIXED_ANSWERS, "more")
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


def shortcuts(train: Iterable[Example], rows: Sequence[Example], outputs: Sequence[str]) -> Scores:
    """A baseline that reads no text: the class that is commonest in train for a row's cue.

    With it goes the outputs' accuracy on the rows where that class is the wrong one.
    """
    seen = collections.defaultdict[str | None, list[int]](list)
    for row in train:
        seen[row.cue].append(_class_of_answer(row.target or ""))
    overall = statistics.mode(itertools.chain(*seen.values()))
    by_cue = {cue: statistics.mode(classes) for cue, classes in seen.items()}
    guessed = np.array([by_cue.get(row.cue, overall) for row in rows])
    golds = np.array([_class_of_answer(row.target or "") for row in rows])
    is_right = np.array(list(map(_class_of_answer, outputs))) == golds
    shares = {
        "micro_accuracy": np.mean(guessed == golds),
        "macro_accuracy": np.mean([np.mean(guessed[golds == x] == x) for x in set(golds)]),
    }
    if (wrong := guessed != golds).any():
        shares["model_accuracy_where_wrong"] = is_right[wrong].mean()
    return {name: round(100 * float(x), 2) for name, x in shares.items()} | {
        "wrong_rows": int(wrong.sum())
    }


def _scores_of(sums: np.ndarray) -> dict[str, float]:
    hits, golds = _matrix(sums).diagonal(), _matrix(sums).sum(axis=1)
    # The official smoothing adds 1 at every order; sacrebleu's leaves the unigrams out.
    smoothed = sums[_CELLS + 1 :] + np.array([1] * 8 + [0, 0] if sums[_CELLS] else 0)
    found = {
        "micro_accuracy": 100 * hits.sum() / golds.sum(),
        "macro_accuracy": 100 * np.mean(hits[golds > 0] / golds[golds > 0]),
    }
    if not _spacy_tokenizer():
        return found
    found |= bleu.cumulative(smoothed)
    # As in Zhong and Zettlemoyer (2019). It needs both decisions and questions to be right.
    return found | {"combined": found["macro_accuracy"] * found["bleu_4"] / 100}


def _matrix(sums: np.ndarray) -> np.ndarray:
    return sums[:_CELLS].reshape(len(_CLASSES), -1)


def _class_of(text: str) -> int:
    return _CLASSES.index(text if text in _CLASSES else "more")


def _class_of_answer(text: str) -> int:
    return _class_of(text.strip().lower())


def _tokenize(text: str) -> str:
    split = _spacy_tokenizer() or str.split  # The classes are the same either way.
    return " ".join(str(token).lower() for token in split(text.strip()))


@functools.cache
def _spacy_tokenizer() -> Any:
    spacy = optional("spacy", "ShARC's BLEU")
    return spacy and spacy.blank("en").tokenizer
