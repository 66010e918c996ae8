"""SARI (Xu et al., 2016), which judges edits: the n-grams that were added, kept and deleted.

It is the mean F1 of the three, over the whole corpus and up to 4-grams. Case counts.
"""

import collections
import re
from collections.abc import Iterator, Sequence

import numpy as np

from bison_jax.scoring.bleu import ORDERS, cleaned
from bison_jax.scoring.tally import References

_TOKEN = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff]|[^\\W\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff]+|\\S"
)

_Grams = collections.Counter[tuple[str, ...]]


def sari(sources: Sequence[str], outputs: Sequence[str], references: References) -> float:
    sums = np.zeros((len(ORDERS), 3, 3))
    for source, output, golds in zip(
        cleaned(sources, [])[0], *cleaned(outputs, references), strict=True
    ):
        texts = [_TOKEN.findall(text) for text in (source, output, *golds)]
        sums += [list(_counts(*(_grams(text, n) for text in texts))) for n in ORDERS]
    right, made, wanted = sums.T
    # Where no edit of a kind was wanted or made, that kind is perfect.
    f1 = np.divide(2 * right, made + wanted, out=np.ones_like(right), where=made + wanted > 0)
    return round(100 * float(f1.mean()), 2)


def _grams(tokens: list[str], n: int) -> _Grams:
    return collections.Counter(zip(*(tokens[i:] for i in range(n)), strict=False))


def _counts(source: _Grams, output: _Grams, *golds: _Grams) -> Iterator[tuple[int, int, int]]:
    """For each kind of edit: the right ones, those made, and those that the references make."""
    gold = collections.Counter(gram for each in golds for gram in each.elements())
    made, wanted = output.keys() - source.keys(), gold.keys() - source.keys()
    yield len(made & wanted), len(made), len(wanted)
    # Weighed as all references together.
    source, output = (_Grams({k: n * len(golds) for k, n in x.items()}) for x in (source, output))
    for ours, theirs in ((source & output, source & gold), (source - output, source - gold)):
        yield (ours & theirs).total(), ours.total(), theirs.total()
