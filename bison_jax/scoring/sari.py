"""SARI (Xu et al., 2016) judges edits by the n-grams that were added, kept and deleted.

It is the mean F1 of those three kinds of edit, over the whole corpus and up to 4-grams. Case
counts.
"""

import collections
import re
from collections.abc import Sequence

import numpy as np

from bison_jax.scoring.bleu import ORDERS, compose, normalize_texts
from bison_jax.scoring.tally import References, Tally

# A token is one letter of a script without spaces, a word of any other script, or one other sign.
_UNSPACED_RANGES = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff"
_TOKEN = re.compile(rf"[{_UNSPACED_RANGES}]|[^\W{_UNSPACED_RANGES}]+|\S")
_SHAPE_OF_COUNTS = (len(ORDERS), 3, 3)  # [order, kind of edit, edit counts]

_Ngrams = collections.Counter[tuple[str, ...]]
# These count the edits of one kind: the right ones, the output's, and the references'.
_EditCounts = tuple[int, int, int]


def sari(sources: Sequence[str], outputs: Sequence[str], references: References) -> float:
    """Returns the corpus's SARI, from 0 to 100."""
    return tally(sources, outputs, references).scores()["sari"]


def tally(sources: Sequence[str], outputs: Sequence[str], references: References) -> Tally:
    outputs, references = normalize_texts(outputs, references)
    counts = np.zeros((len(sources), *_SHAPE_OF_COUNTS))
    for row, source, output, golds in zip(counts, sources, outputs, references, strict=True):
        source_tokens = _TOKEN.findall(compose(source))
        output_tokens = _TOKEN.findall(output)
        gold_tokens = [_TOKEN.findall(gold) for gold in golds]
        row += [_count_edits(source_tokens, output_tokens, gold_tokens, order) for order in ORDERS]
    return Tally(counts.reshape(len(sources), np.prod(_SHAPE_OF_COUNTS)), _sari_of_sums)


def _sari_of_sums(sums: np.ndarray) -> dict[str, float]:
    right, by_output, by_references = sums.reshape(_SHAPE_OF_COUNTS).T
    total = by_output + by_references
    # Where neither the outputs nor the references make an edit of some kind, that kind is perfect.
    f1 = np.divide(2 * right, total, out=np.ones_like(right), where=total > 0)
    return {"sari": 100 * float(f1.mean())}


def _count_edits(
    source_tokens: list[str], output_tokens: list[str], gold_tokens: list[list[str]], order: int
) -> list[_EditCounts]:
    """Returns the counts of the added, the kept and the deleted n-grams of one order."""
    source = _count_ngrams(source_tokens, order)
    output = _count_ngrams(output_tokens, order)
    gold = _Ngrams()  # of all references together
    for tokens in gold_tokens:
        gold.update(_count_ngrams(tokens, order))

    # An added n-gram counts once, however often it occurs.
    output_added = output.keys() - source.keys()
    gold_added = gold.keys() - source.keys()
    added = (len(output_added & gold_added), len(output_added), len(gold_added))

    # For the other kinds, the source and the output weigh as much as all references together.
    source = _scale(source, len(gold_tokens))
    output = _scale(output, len(gold_tokens))
    kept = _compare_edits(source & output, source & gold)
    deleted = _compare_edits(source - output, source - gold)
    return [added, kept, deleted]


def _count_ngrams(tokens: list[str], order: int) -> _Ngrams:
    shifted = [tokens[offset:] for offset in range(order)]
    return collections.Counter(zip(*shifted, strict=False))


def _scale(ngrams: _Ngrams, factor: int) -> _Ngrams:
    return collections.Counter({ngram: count * factor for ngram, count in ngrams.items()})


def _compare_edits(by_output: _Ngrams, by_references: _Ngrams) -> _EditCounts:
    right = by_output & by_references
    return right.total(), by_output.total(), by_references.total()
