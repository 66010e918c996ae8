"""Computes ShARC's official scores: accuracy over four classes, and BLEU on follow-up questions."""

import functools
import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bison_jax.data.examples import Example
from bison_jax.runtime.imports import import_optional
from bison_jax.scoring import bleu
from bison_jax.scoring.tally import References, Scores, Tally

FIXED_ANSWERS = ("yes", "no", "irrelevant")
_QUESTION_CLASS = "more"  # the class of any other answer, which is a follow-up question
_CLASSES = (*FIXED_ANSWERS, _QUESTION_CLASS)

# These counts of an example stand side by side in one row.
_CONFUSION_SIZE = len(_CLASSES) ** 2
_CONFUSION = slice(0, _CONFUSION_SIZE)  # the flat confusion matrix, with 1 in the example's cell
_IS_BLEU_PAIR = _CONFUSION_SIZE  # 1 if both the output and the gold answer are questions
_BLEU_COUNTS = slice(_IS_BLEU_PAIR + 1, None)  # those of `bleu.ngram_counts`, for such a pair
_COUNTS_PER_EXAMPLE = _CONFUSION_SIZE + 1 + bleu.COUNTS_PER_EXAMPLE


def scores(outputs: Sequence[str], references: References) -> Scores:
    """Returns the official scores. Those that rest on BLEU are left out where spaCy is absent."""
    counted = tally(outputs, references)
    result: Scores = {"examples": len(outputs), **counted.scores()}
    if _spacy_tokenizer():
        result["bleu_pairs"] = int(counted.counts[:, _IS_BLEU_PAIR].sum())
    return result


def tally(outputs: Sequence[str], references: References) -> Tally:
    """Tallies the official scores. Each example has exactly one reference."""
    counts = np.zeros((len(outputs), _COUNTS_PER_EXAMPLE), np.int64)
    for row, output, (gold,) in zip(counts, outputs, references, strict=True):
        output = _tokenize(output)
        gold = _tokenize(gold)
        confusion_cell = len(_CLASSES) * _class_index(gold) + _class_index(output)
        row[confusion_cell] = 1
        if output not in _CLASSES and gold not in _CLASSES:
            row[_IS_BLEU_PAIR] = 1
            row[_BLEU_COUNTS] = bleu.ngram_counts([output], [[gold]])[0]
    return Tally(counts, _scores_of_sums)


def confusion(counted: Tally) -> Scores:
    """Returns, for each gold class, how often the outputs had each class."""
    matrix = _confusion_matrix(counted.counts.sum(axis=0))
    by_gold_class = {}
    for gold_class, counts in zip(_CLASSES, matrix.tolist(), strict=True):
        by_gold_class[gold_class] = dict(zip(_CLASSES, counts, strict=True))
    return {"confusion": by_gold_class}


def shortcuts(train: Iterable[Example], rows: Sequence[Example], outputs: Sequence[str]) -> Scores:
    """Scores a baseline that reads no text, but gives the commonest class in train for a row's cue.

    The result also has the outputs' accuracy on the rows where that class is the wrong one.
    """
    guessed_classes = _guess_classes_by_cue(train, rows)
    gold_classes = np.array([_answer_class(row.target or "") for row in rows])
    output_classes = np.array([_answer_class(output) for output in outputs])
    guess_is_right = guessed_classes == gold_classes
    output_is_right = output_classes == gold_classes

    class_accuracies = [guess_is_right[gold_classes == index].mean() for index in set(gold_classes)]
    result: Scores = {
        "micro_accuracy": _percent(guess_is_right.mean()),
        "macro_accuracy": _percent(np.mean(class_accuracies)),
    }
    guess_is_wrong = ~guess_is_right
    if guess_is_wrong.any():
        result["model_accuracy_where_wrong"] = _percent(output_is_right[guess_is_wrong].mean())
    result["wrong_rows"] = int(guess_is_wrong.sum())
    return result


def _guess_classes_by_cue(train: Iterable[Example], rows: Sequence[Example]) -> np.ndarray:
    """Returns the commonest class in train for each row's cue, or overall if the cue is new."""
    classes_by_cue: dict[str | None, list[int]] = {}
    for row in train:
        classes_by_cue.setdefault(row.cue, []).append(_answer_class(row.target or ""))
    commonest_overall = statistics.mode(itertools.chain.from_iterable(classes_by_cue.values()))
    commonest_by_cue = {cue: statistics.mode(classes) for cue, classes in classes_by_cue.items()}
    return np.array([commonest_by_cue.get(row.cue, commonest_overall) for row in rows])


def _percent(share: np.floating) -> float:
    return round(100 * float(share), 2)


def _scores_of_sums(sums: np.ndarray) -> dict[str, float]:
    matrix = _confusion_matrix(sums)
    right_counts = matrix.diagonal()
    gold_counts = matrix.sum(axis=1)
    class_occurs = gold_counts > 0
    result = {
        "micro_accuracy": 100 * right_counts.sum() / gold_counts.sum(),
        "macro_accuracy": 100 * np.mean(right_counts[class_occurs] / gold_counts[class_occurs]),
    }
    if not _spacy_tokenizer():
        return result

    bleu_counts = sums[_BLEU_COUNTS].copy()
    if sums[_IS_BLEU_PAIR]:
        # The official smoothing adds 1 at every order, while sacreBLEU's leaves the unigrams out.
        bleu_counts[bleu.MATCHES] += 1
        bleu_counts[bleu.TOTALS] += 1
    result |= bleu.cumulative_bleu(bleu_counts)
    # This is as in Zhong and Zettlemoyer (2019). It needs both decisions and questions to be right.
    result["combined"] = result["macro_accuracy"] * result["bleu_4"] / 100
    return result


def _confusion_matrix(sums: np.ndarray) -> np.ndarray:
    """Returns the counts as [gold class, output's class]."""
    return sums[_CONFUSION].reshape(len(_CLASSES), len(_CLASSES))


def _class_index(text: str) -> int:
    """Returns the class of a text that is already stripped and in lower case."""
    return _CLASSES.index(text if text in _CLASSES else _QUESTION_CLASS)


def _answer_class(answer: str) -> int:
    return _class_index(answer.strip().lower())


def _tokenize(text: str) -> str:
    """Returns the text's tokens in lower case, separated by spaces."""
    split = _spacy_tokenizer() or str.split  # The classes are the same either way.
    return " ".join(str(token).lower() for token in split(text.strip()))


@functools.cache
def _spacy_tokenizer() -> Any:
    """Returns the tokeniser that the official BLEU uses, or None if spaCy is not installed."""
    spacy = import_optional("spacy", "ShARC's BLEU")
    if spacy is None:
        return None
    return spacy.blank("en").tokenizer
