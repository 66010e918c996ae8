"""From train.minutes to a number of steps, by timing the first ones."""

import logging
import math
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple

import jax

from bison_jax.config import Config, with_values
from bison_jax.runtime import devices, hosts
from bison_jax.training.choosing.encoders import LEAST_SHARE, MOST_EPOCHS
from bison_jax.training.choosing.resolving import where_unset
from bison_jax.training.judging.scorer import HeldOut
from bison_jax.training.running import memory
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.running.trainer import Trainer

_log = logging.getLogger(__name__)
_FEWEST_TIMED, _MOST_TIMED = 3, 200  # steps
_TIMED_SECONDS, _TIMED_SHARE = 2.5, 0.01  # The latter is of the budget, if that is more.
_FEWEST_STEPS = 300  # that the limit on epochs leaves a small file
# What scoring takes. The first in compilations of a train step, the second in examples trained on.
_SCORING_COMPILATIONS, _EXAMPLE_SCORED = 1.4, 0.8
_SAVING_SECONDS, _LOOKUP_SECONDS = 1.0, 1.5e-4  # a checkpoint; and each training row
_SCORING_SHARE, _MOST_SCORINGS, _FEWEST_SCORED = 0.08, 8, 1000
_SPLIT_SHARE = 0.04  # of the budget, to score one split once


class Pace(NamedTuple):
    step: float  # seconds, on average
    compiling: float  # seconds for each shape


def pace(trainer: Trainer, minutes: float | None) -> Pace:
    """Compiles the shapes, and times some steps. The trainer is then as it was."""
    state, start = devices.first_copy(trainer.state), time.perf_counter()
    enough = max(_TIMED_SECONDS, _TIMED_SHARE * 60 * (minutes or 0))
    with memory.explained(trainer.memory_advice):
        shapes = trainer.compile_shapes()
        compiling, end = (time.perf_counter() - start) / shapes, time.perf_counter() + enough
        known, seconds, tokens = set[tuple[int, int]](), list[float](), 0

        def goes_on() -> bool:
            return len(seconds) < (_MOST_TIMED if time.perf_counter() < end else _FEWEST_TIMED)

        while hosts.on_first(goes_on)():
            length, shape = trainer.length_at(trainer.step), trainer.shape_at(trainer.step)
            start = time.perf_counter()
            jax.block_until_ready(trainer.advance())
            if shape in known:  # A program's first run takes most of a second longer.
                seconds.append(time.perf_counter() - start)
                tokens += length
            known.add(shape)
    lengths = map(trainer.length_at, range(min(trainer.batches.steps_per_epoch, 1000)))
    trainer.resume(state, 0)
    # The mean and not the median, as the run will have its slow steps too.
    return Pace(sum(seconds) / tokens * statistics.fmean(lengths), compiling)


def of_run(run: Prepared, speed: Pace, held_out: Mapping[str, HeldOut], started: float) -> Config:
    sizes = {split: len(held.groups) for split, held in held_out.items()}
    return within(run.config, speed, time.monotonic() - started, run.batches.steps_per_epoch, sizes)


def within(
    config: Config,
    speed: Pace,
    spent: float,  # seconds
    steps_per_epoch: int,
    held_out: Mapping[str, int],  # each split's examples
) -> Config:
    """With its steps; and with how often and how much is scored, unless those are set."""
    assert config.train.minutes and config.train.batch_size
    budget, size = 60 * config.train.minutes, config.train.batch_size
    an_example = _EXAMPLE_SCORED * speed.step / size
    most = max(int(_SPLIT_SHARE * budget / an_example), _FEWEST_SCORED)
    if config.data.eval_limit is None and max(held_out.values(), default=0) > most:
        _log.info("To leave time for training, only the first %d held-out examples count.", most)
        config = with_values(config, {"data.eval_limit": most})
    seconds = {x: an_example * min(n, config.data.eval_limit or n) for x, n in held_out.items()}
    a_scoring = seconds.pop("dev", 0) + _SAVING_SECONDS
    left = budget - spent - sum(seconds.values())
    if held_out:
        left -= _SCORING_COMPILATIONS * speed.compiling
        left -= _LOOKUP_SECONDS * size * steps_per_epoch * len(held_out)

    enough = max(MOST_EPOCHS * steps_per_epoch, _FEWEST_STEPS)
    # Within the first epochs the last model is the best, so earlier scorings would be wasted.
    epochs = min(left / speed.step, enough) / steps_per_epoch
    scorings = max(int(min(epochs / 2, _SCORING_SHARE * budget / a_scoring, _MOST_SCORINGS)), 1)
    if every := config.train.eval_every:
        a_step, left = speed.step + a_scoring / every, left - a_scoring
    else:
        a_step, left = speed.step, left - a_scoring * (scorings + bool(config.train.init_from))
    steps = min(max(int(max(left, LEAST_SHARE * budget) / a_step), 1), enough)
    ending = " More would only learn the rows by heart, so it ends early." * (steps == enough)
    _log.info(
        f"A step takes {speed.step:.2g} s, so {config.train.minutes:g} minutes allow {steps} "
        f"steps, or {steps / steps_per_epoch:.1f} epochs.{ending}"
    )
    config = with_values(config, {"train.steps": steps})
    interval = math.ceil(steps / scorings) if "dev" in held_out else None
    return where_unset(config, {"train.eval_every": interval})
