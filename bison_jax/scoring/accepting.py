"""Measures how many outputs could be used unread, going by their `p_correct`."""

import itertools
from collections.abc import Sequence

from bison_jax.scoring.bleu import normalize_texts
from bison_jax.scoring.overlap import is_exact
from bison_jax.scoring.tally import References, Scores

PRECISION = 0.95  # the share of the accepted outputs that must be exactly right
_MIN_THRESHOLD = 0.5
_MIN_ACCEPTED_OUTPUTS = 20  # Fewer could all be right by luck.

# Each pair holds an output's `p_correct`, and whether the output is exactly right.
Judgements = list[tuple[float, bool]]


def judge_outputs(
    chances: Sequence[float | None], outputs: Sequence[str], references: References
) -> Judgements:
    """Pairs each output's chance with whether it is exactly right. No chance counts as 0."""
    outputs, references = normalize_texts(outputs, references)
    return [
        (chance or 0.0, is_exact(output, golds))
        for chance, output, golds in zip(chances, outputs, references, strict=True)
    ]


def threshold(judgements: Judgements) -> float | None:
    """Returns the lowest chance such that enough of the outputs that reach it are right.

    It is at least a half, or it would accept outputs that are known to be doubtful. It is None if
    no threshold will do.
    """
    likely = [judgement for judgement in judgements if judgement[0] >= _MIN_THRESHOLD]
    accepted_count = 0
    right_count = 0
    lowest = None
    surest_first = sorted(likely, reverse=True)
    # Outputs of equal chance can only be accepted together.
    for chance, ties in itertools.groupby(surest_first, key=lambda judgement: judgement[0]):
        for _, is_right in ties:
            accepted_count += 1
            right_count += is_right
        if accepted_count >= _MIN_ACCEPTED_OUTPUTS and right_count >= PRECISION * accepted_count:
            lowest = chance if accepted_count < len(likely) else _MIN_THRESHOLD
    return lowest


def scores(judgements: Judgements, min_chance: float) -> Scores:
    """Returns the percentage of outputs that reach a threshold, and of right ones among those."""
    accepted = [is_right for chance, is_right in judgements if chance >= min_chance]
    share = len(accepted) / len(judgements)
    precision = sum(accepted) / max(len(accepted), 1)
    return {
        "threshold": min_chance,
        "share": round(100 * share, 2),
        "precision": round(100 * precision, 2),
    }
