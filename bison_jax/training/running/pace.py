"""A run with train.minutes times its first steps, to learn how many it can afford."""

import statistics
import time
from collections.abc import Callable

import jax

from bison_jax.runtime import devices, hosts
from bison_jax.training.choosing.facts import Timing
from bison_jax.training.running import memory
from bison_jax.training.running.trainer import Trainer

_MIN_TIMED_STEPS = 3
_MAX_TIMED_STEPS = 200
_MIN_TIMED_SECONDS = 2.5
_TIMED_SHARE = 0.01  # of the minutes
_STEPS_FOR_MEAN_LENGTH = 1000


def time_steps(trainer: Trainer, minutes: float | None, started: float) -> Timing:
    """Compiles the shapes and times some steps. Afterwards the trainer is as it was before.

    `started` is the monotonic time at which the command began. All hosts get the first one's times.
    """
    initial_state = devices.first_copy(trainer.state)
    seconds_to_time = max(_MIN_TIMED_SECONDS, _TIMED_SHARE * 60 * (minutes or 0))
    with memory.advice_if_exhausted(trainer.memory_advice):
        start = time.perf_counter()
        shape_count = trainer.compile_shapes()
        compile_seconds = (time.perf_counter() - start) / shape_count
        seconds_per_token = _seconds_per_token(trainer, time.perf_counter() + seconds_to_time)
    trainer.resume(initial_state, 0)

    # The timed steps may have been shorter or longer than those of a whole epoch.
    steps_per_epoch = trainer.batches.steps_per_epoch
    steps = range(min(steps_per_epoch, _STEPS_FOR_MEAN_LENGTH))
    step_seconds = seconds_per_token * statistics.fmean(trainer.length_at(step) for step in steps)
    timing = Timing(step_seconds, compile_seconds, time.monotonic() - started, steps_per_epoch)
    return hosts.on_first(lambda: timing)()


def _seconds_per_token(trainer: Trainer, deadline: float) -> float:
    """Returns the mean, and not the median, since the run will have its slow steps too."""
    shapes_run = set()
    durations: list[float] = []
    tokens = 0

    def wants_another() -> bool:
        has_time = time.perf_counter() < deadline
        return len(durations) < (_MAX_TIMED_STEPS if has_time else _MIN_TIMED_STEPS)

    goes_on: Callable[[], bool] = hosts.on_first(wants_another)
    while goes_on():
        length = trainer.length_at(trainer.step)
        shape = trainer.shape_at(trainer.step)
        start = time.perf_counter()
        jax.block_until_ready(trainer.advance())
        if shape in shapes_run:  # A program's first run takes most of a second longer.
            durations.append(time.perf_counter() - start)
            tokens += length
        shapes_run.add(shape)
    return sum(durations) / tokens
