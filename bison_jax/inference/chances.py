"""An output's `p_correct`, its chance of being exactly right, is given here and nowhere else."""

from collections.abc import Callable, Sequence

from bison_jax.inference.calibration import Calibration

# A calibration holds only for sources like those that it was fitted on. A check gets many sources
# at once, and says for each whether it is such a one.
SourceCheck = Callable[[Sequence[str]], Sequence[bool]]


def accept_all(sources: Sequence[str]) -> list[bool]:
    return [True] * len(sources)


def p_correct(
    calibration: Calibration | None, scores: Sequence[float], *, finished: bool, accepted: bool
) -> float | None:
    """Returns the chance for an output whose pieces have these scores, or None if none is known.

    `accepted` is what the model's check said of the source.
    """
    if calibration is None or not scores:
        return None
    if not (finished and accepted):
        return 0.0
    return calibration.p_correct(scores)
