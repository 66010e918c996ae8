"""Exact match and ROUGE-L: means over the examples, each against its closest reference."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from bison_jax.runtime.imports import optional
from bison_jax.scoring.tally import References, Tally

# Thai, Lao, Tibetan, Burmese, Khmer and Japanese kana.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


def letters_apart(text: str) -> str:
    """In a script without spaces each letter counts as a word, as an ideograph does."""
    return UNSPACED.sub(r" \g<0> ", text)


def tally(outputs: Sequence[str], references: References) -> Tally:
    rows = [
        (1, is_exact(output, golds), _rouge_l(output, golds))
        for output, golds in zip(outputs, references, strict=True)
    ]
    return Tally(np.array(rows, float).reshape(-1, 3), _means)


def is_exact(output: str, golds: Sequence[str]) -> bool:
    return output.strip() in map(str.strip, golds)


def _means(sums: np.ndarray) -> dict[str, float]:
    count, exact, rouge = sums
    means = {"exact_match": 100 * exact / max(count, 1)}
    return means | ({"rouge_l": 100 * rouge / max(count, 1)} if _distances() else {})


def _distances() -> Any:
    return optional("rapidfuzz.distance", "rouge_l")


def _rouge_l(output: str, golds: Sequence[str]) -> float:
    """Its F-score is twice the longest common subsequence over both lengths, as Indel's is."""
    if not (_distances() and (words := _words(output))):
        return 0
    return max(_distances().Indel.normalized_similarity(words, _words(gold)) for gold in golds)


def _words(text: str) -> list[str]:
    """As ROUGE has them in English, but with the letters of every script. An ideograph is one."""

    def kind(letter: str) -> str:
        if unicodedata.category(letter)[0] not in "LNM":
            return "gap"
        return "ideograph" if "\u2e80" <= letter <= "\u9fff" else "letter"

    runs = itertools.groupby(unicodedata.normalize("NFC", letters_apart(text).lower()), kind)
    parts = (["".join(run)] if key == "letter" else run for key, run in runs if key != "gap")
    return list(itertools.chain.from_iterable(parts))
