"""Computes exact match and ROUGE-L, as means over examples, each against its closest reference."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from bison_jax.runtime.imports import import_optional
from bison_jax.scoring import records
from bison_jax.scoring.tally import References, Tally

# Thai, Lao, Tibetan, Burmese, Khmer and Japanese kana are written without spaces between words.
UNSPACED_LETTER = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")
_FIRST_IDEOGRAPH = "\u2e80"
_LAST_IDEOGRAPH = "\u9fff"
_WORD_CATEGORIES = "LNM"  # Unicode's letters, numbers and marks


def space_out_letters(text: str) -> str:
    """Makes each letter of a script without spaces count as a word, as an ideograph does."""
    return UNSPACED_LETTER.sub(r" \g<0> ", text)


def tally(outputs: Sequence[str], references: References) -> Tally:
    """Tallies three counts for each example: 1, whether it is exactly right, and its ROUGE-L."""
    rows = [
        (1, is_exact(output, golds), _rouge_l(output, golds))
        for output, golds in zip(outputs, references, strict=True)
    ]
    return Tally(np.array(rows, float).reshape(-1, 3), _mean_scores)


def is_exact(output: str, golds: Sequence[str]) -> bool:
    """Returns whether the output equals one of its references, but for white space at the ends.

    Records are compared by their values.
    """
    return output.strip() in [gold.strip() for gold in golds] or records.is_equal(output, golds)


def _mean_scores(sums: np.ndarray) -> dict[str, float]:
    example_count, exact_count, rouge_sum = sums
    scores = {"exact_match": 100 * exact_count / max(example_count, 1)}
    if _rapidfuzz_distance():
        scores["rouge_l"] = 100 * rouge_sum / max(example_count, 1)
    return scores


def _rapidfuzz_distance() -> Any:
    """Returns the module that ROUGE-L needs, or None if it is not installed."""
    return import_optional("rapidfuzz.distance", "rouge_l")


def _rouge_l(output: str, golds: Sequence[str]) -> float:
    """Returns the F-score of ROUGE-L against the closest reference.

    That is twice the longest common subsequence over the sum of both lengths, which is also what
    Indel's similarity is.
    """
    distance = _rapidfuzz_distance()
    if not distance:
        return 0
    words = _split_words(output)
    if not words:
        return 0
    return max(distance.Indel.normalized_similarity(words, _split_words(gold)) for gold in golds)


def _split_words(text: str) -> list[str]:
    """Returns words as ROUGE finds them in English, but in any script. An ideograph is a word."""
    text = unicodedata.normalize("NFC", space_out_letters(text).lower())
    words: list[str] = []
    for kind, characters in itertools.groupby(text, _character_kind):
        if kind == "letter":
            words.append("".join(characters))
        elif kind == "ideograph":
            words.extend(characters)
    return words


def _character_kind(character: str) -> Literal["letter", "ideograph", "separator"]:
    if unicodedata.category(character)[0] not in _WORD_CATEGORIES:
        return "separator"
    if _FIRST_IDEOGRAPH <= character <= _LAST_IDEOGRAPH:
        return "ideograph"
    return "letter"
