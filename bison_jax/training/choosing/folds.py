"""These rules choose folds where a held-out part would be too small to judge by."""

import math
from collections.abc import Iterator

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.tasks import TASKS
from bison_jax.tasks.folds import MIN_PARTS, taught_share
from bison_jax.training.choosing import steps
from bison_jax.training.choosing.basics import is_any_order
from bison_jax.training.choosing.facts import Facts, Timing
from bison_jax.training.choosing.recipe import Choice

_MIN_SOURCES_PER_FOLD = 2
# The folds are to hold out this many sources in all, and the second number if time is short.
_WANTED_HELD_OUT = 200
_MIN_HELD_OUT = 100
_ENOUGH_EPOCHS = 20  # for each model, before more folds are worth their time
_EPOCHS_TO_JUDGE_IN_ANY_ORDER = 3  # that take as long as a fold's writing by each strategy


def folds(config: Config, facts: Facts) -> Iterator[Choice]:
    """Chooses the fewest folds that will do, and once the steps are timed as many as fit."""
    if config.train.folds:
        _check(config, facts)
    if not _suits_folds(config, facts):
        yield Choice({"train.folds": 0}, "The model is judged on rows that it never trains on.")
        return
    count = fewest_folds(facts)
    timing = facts.machine.timing
    if timing:
        enough_steps = _ENOUGH_EPOCHS * timing.steps_per_epoch
        for more in range(count + 1, _folds_to_hold_out(_WANTED_HELD_OUT, facts) + 1):
            if _affordable_steps(more, config, facts, timing) >= enough_steps:
                count = more
    reason = "There are too few rows to set some aside, so other models are judged in its place."
    yield Choice({"train.folds": count}, reason)


def step_count(config: Config, facts: Facts) -> Iterator[Choice]:
    """Shares the time out among the folds' models and the one that is kept."""
    timing = facts.machine.timing
    count = config.train.folds
    if timing is None or not count:
        return
    affordable = _affordable_steps(count, config, facts, timing)
    step_total = min(affordable, steps.useful_steps(config, facts, timing))
    reason = (
        f"A step takes {timing.step_seconds:.2g} s, and the model trains on all rows for "
        f"{step_total / timing.steps_per_epoch:.1f} epochs. To judge it, others train first, each "
        "without some rows."
    )
    yield Choice({"train.steps": step_total}, reason, is_logged=True)


def _affordable_steps(fold_count: int, config: Config, facts: Facts, timing: Timing) -> int:
    """Returns how many steps the time allows the model that is kept."""
    seconds = steps.seconds_after_compiling(config, facts, timing)
    # A fold's model reads all sources and writes for some, which takes about an epoch's time.
    epochs = _EPOCHS_TO_JUDGE_IN_ANY_ORDER if is_any_order(config) else 1
    step_total = seconds / timing.step_seconds - fold_count * epochs * timing.steps_per_epoch
    return max(int(step_total / work_factor(fold_count)), 1)


def fewest_folds(facts: Facts) -> int:
    return _folds_to_hold_out(_MIN_HELD_OUT, facts)


def _folds_to_hold_out(count: int, facts: Facts) -> int:
    return min(math.ceil(count * MIN_PARTS / facts.profile.source_count), MIN_PARTS)


def work_factor(fold_count: int) -> float:
    """Returns the steps of all of a run's models, as a multiple of those of the one kept."""
    return 1 + fold_count * taught_share(fold_count)


def _suits_folds(config: Config, facts: Facts) -> bool:
    train = config.train
    wants_dev = train.select or train.patience or train.eval_every
    if not train.minutes or wants_dev or _obstacle(config, facts):
        return False
    profile = facts.profile
    return profile.has_few_sources and profile.source_count >= _MIN_SOURCES_PER_FOLD * MIN_PARTS


def _check(config: Config, facts: Facts) -> None:
    assert config.train.folds
    obstacle = _obstacle(config, facts)
    if facts.profile.source_count < _MIN_SOURCES_PER_FOLD * max(config.train.folds, MIN_PARTS):
        obstacle = "with so few sources"
    if config.train.select or config.train.patience or config.train.eval_every:
        obstacle = "with train.select, train.patience or train.eval_every, which need a dev set"
    if obstacle:
        raise UserError(f"There can be no folds {obstacle}. Unset train.folds.")


def _obstacle(config: Config, facts: Facts) -> str | None:
    if not TASKS[config.data.task].is_of_pairs:
        return f"with data.task={config.data.task}"
    if config.data.dev or config.data.test or config.data.eval_limit is not None:
        return "beside data.dev, data.test or data.eval_limit"
    if facts.parent:
        return "from a trained model, which may know the rows that they hold out"
    return None
