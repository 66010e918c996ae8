"""What to do when a device's memory runs out. `plan` and `train` give the same advice."""

import contextlib
import math
from collections.abc import Callable, Iterator

from bison_jax.errors import RunError, is_out_of_memory

STATE_ADVICE = "Choose a smaller model.name, or shorter data.max_source_length"
DECODING_ADVICE = "Lower --config.decode.batch_size"


def thriftier(rows: int, passes: int, rematerialize: bool) -> Iterator[tuple[int, bool]]:
    """The (passes, rematerialize) to try next for so many rows a device; the cheaper ones first."""
    while passes < rows:
        passes = math.ceil(rows / (math.ceil(rows / passes) // 2))
        yield passes, rematerialize
    if not rematerialize:
        yield rows, True


def as_flags(passes: int, rematerialize: bool) -> str:
    again = " --config.train.rematerialize=true" if rematerialize else ""
    return f"--config.train.accumulation={passes}{again}"


def training_advice(rows: int, passes: int, rematerialize: bool) -> str:
    for option in thriftier(rows, passes, rematerialize):
        return f"Resume with {as_flags(*option)}"
    return STATE_ADVICE


@contextlib.contextmanager
def explained(advice: str | Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = advice if isinstance(advice, str) else advice()
        raise RunError(
            f"The device ran out of memory. {advice}. Earlier checkpoints are whole."
        ) from error
