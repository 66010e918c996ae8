"""How many outputs could be used unread, by their `p_correct`."""

import itertools
from collections.abc import Sequence

from bison_jax.scoring.bleu import cleaned
from bison_jax.scoring.overlap import is_exact
from bison_jax.scoring.tally import References, Scores

PRECISION = 0.95
_FEWEST = 20  # accepted outputs. Fewer could all be right by luck.

Judged = list[tuple[float, bool]]  # each output's chance, and whether it is exactly right


def judged(chances: Sequence[float | None], outputs: Sequence[str], golds: References) -> Judged:
    is_right = map(is_exact, *cleaned(outputs, golds))
    return [(chance or 0.0, right) for chance, right in zip(chances, is_right, strict=True)]


def threshold(outputs: Judged) -> float | None:
    """The lowest from which up enough of them are right; 0 if none need be left out."""
    count, right, lowest = 0, 0, None
    for chance, equals in itertools.groupby(sorted(outputs, reverse=True), lambda x: x[0]):
        for _, is_right in equals:
            count, right = count + 1, right + is_right
        if count >= _FEWEST and right >= PRECISION * count:
            lowest = chance if count < len(outputs) else 0.0
    return lowest


def scores(outputs: Judged, least: float) -> Scores:
    """In percent: the outputs that reach the threshold, and the right ones among those."""
    taken = [is_right for chance, is_right in outputs if chance >= least]
    share, precision = len(taken) / len(outputs), sum(taken) / max(len(taken), 1)
    return {
        "threshold": least,
        "share": round(100 * share, 2),
        "precision": round(100 * precision, 2),
    }
