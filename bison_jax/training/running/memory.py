"""Says what to do when a device's memory runs out. `plan` and `train` give the same advice."""

import contextlib
import math
from collections.abc import Callable, Iterator

from bison_jax.errors import RunError, is_out_of_memory

STATE_ADVICE = "Choose a smaller model.name, or shorter data.max_source_length"
DECODING_ADVICE = "Lower --config.decode.batch_size"


def lower_memory_options(rows: int, passes: int, rematerialize: bool) -> Iterator[tuple[int, bool]]:
    """Yields the (passes, rematerialize) that need less memory, for this many rows a device.

    The options that cost the least time come first. Each halves the rows of a pass, and only when
    a pass has a single row are the layers recomputed in the backward pass.
    """
    while passes < rows:
        rows_per_pass = math.ceil(rows / passes)
        passes = math.ceil(rows / (rows_per_pass // 2))
        yield passes, rematerialize
    if not rematerialize:
        yield rows, True


def as_flags(passes: int, rematerialize: bool) -> str:
    """Returns the flags that choose this option on the command line."""
    flags = f"--config.train.accumulation={passes}"
    if rematerialize:
        flags += " --config.train.rematerialize=true"
    return flags


def training_advice(rows: int, passes: int, rematerialize: bool) -> str:
    """Returns what to try after a train step of this size has run out of memory."""
    option = next(lower_memory_options(rows, passes, rematerialize), None)
    if option is None:
        return STATE_ADVICE
    return f"Resume with {as_flags(*option)}"


@contextlib.contextmanager
def advice_if_exhausted(advice: str | Callable[[], str]) -> Iterator[None]:
    """Turns an out-of-memory error into a `RunError` that gives the advice."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sentence = advice if isinstance(advice, str) else advice()
        raise RunError(
            f"The device ran out of memory. {sentence}. Earlier checkpoints are whole."
        ) from error
