"""A run with train.minutes times its first step, to learn how many it can afford."""

import math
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
_TIMED_SHARE = 0.01  # of the minutes
_MIN_TIMED_SECONDS = 1.0
_STEPS_FOR_MEAN_WORK = 2000


def time_steps(trainer: Trainer, minutes: float | None, started: float) -> Timing:
    """Compiles the first step and times it. Afterwards the trainer is as it was before.

    `started` is the monotonic time at which the command began. All hosts get the first one's times.
    """
    initial_state = devices.first_copy(trainer.state)
    seconds_to_time = max(_MIN_TIMED_SECONDS, _TIMED_SHARE * 60 * (minutes or 0))
    with memory.advice_if_exhausted(trainer.memory_advice):
        start = time.perf_counter()
        trainer.compile_ahead(step=0)
        _take_first_step(trainer)  # A program's first run is slow too.
        compile_seconds = time.perf_counter() - start
        first_step_seconds = _mean_seconds(trainer, time.perf_counter() + seconds_to_time)
    trainer.resume(initial_state, 0)

    steps_per_epoch = trainer.batches.steps_per_epoch
    steps = range(0, steps_per_epoch, math.ceil(steps_per_epoch / _STEPS_FOR_MEAN_WORK))
    mean_work = statistics.fmean(trainer.padded_work_at(step) for step in steps)
    timing = Timing(
        step_seconds=first_step_seconds * mean_work / trainer.padded_work_at(0),
        compile_seconds=compile_seconds,
        spent_seconds=time.monotonic() - started,
        steps_per_epoch=steps_per_epoch,
        shapes_left=len({trainer.shape_at(step) for step in steps}) - 1,
    )
    return hosts.on_first(lambda: timing)()


def _mean_seconds(trainer: Trainer, deadline: float) -> float:
    """Returns the mean, and not the median, since the run will have its slow steps too."""
    durations: list[float] = []

    def wants_another() -> bool:
        has_time = time.perf_counter() < deadline
        return len(durations) < (_MAX_TIMED_STEPS if has_time else _MIN_TIMED_STEPS)

    goes_on: Callable[[], bool] = hosts.on_first(wants_another)
    while goes_on():
        start = time.perf_counter()
        _take_first_step(trainer)
        durations.append(time.perf_counter() - start)
    return statistics.fmean(durations)


def _take_first_step(trainer: Trainer) -> None:
    trainer.step = 0
    jax.block_until_ready(trainer.advance())
