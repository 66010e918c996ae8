"""Keeps Orbax checkpoints in `state/STEP`: the latest, to resume from, and the best."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import optax
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from orbax.checkpoint import v1 as ocp

from bison_jax import formats
from bison_jax.errors import UserError, first_line
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts, storage, worker_process
from bison_jax.training.running.history import History
from bison_jax.training.running.step import TrainState

_ADAM_MOMENTS = ("mu", "nu")
_MAX_QUOTED_CHARACTERS = 300  # of Orbax's error, in ours
T = TypeVar("T")


class _Checkpoint(NamedTuple):
    params: Params
    moments: dict[str, Params]
    history: History


def latest_step(folder: epath.Path) -> int | None:
    """Returns the step of the newest checkpoint, or None if there is none."""
    if not folder.exists():
        return None
    return _as_single_host(_latest_step, folder)


def save(
    folder: epath.Path, step: int, state: TrainState, history: History, keep: Collection[int]
) -> None:
    """Saves a checkpoint, and deletes the earlier ones whose steps are not in `keep`."""
    # The saved form has names of our own, so that it outlives changes to Optax's classes.
    saved_state = {"params": state.params}
    for name in _ADAM_MOMENTS:
        saved_state[name] = optax.tree.get(state.optimizer, name)
    items = {"state": saved_state, "history": dataclasses.asdict(history)}
    _as_single_host(_save, folder, step, items, keep)


def prune(folder: epath.Path, keep: Collection[int]) -> None:
    """Deletes all checkpoints but the latest and those whose steps are in `keep`.

    Orbax prunes as it saves, but a scoring after the last save may find a new best.
    """
    _as_single_host(_prune, folder, keep)


def restore(
    folder: epath.Path, step: int, optimizer: optax.GradientTransformation
) -> tuple[TrainState, History]:
    """Loads a checkpoint. The state has NumPy arrays, which fit any number of devices."""
    checkpoint = _as_single_host(_load, folder / str(step))
    template = jax.eval_shape(optimizer.init, checkpoint.params)
    optimizer_state = optax.tree.set(template, count=np.int32(step), **checkpoint.moments)
    return TrainState(checkpoint.params, optimizer_state), checkpoint.history


def trained_params(folder: epath.Path, step: int) -> Params:
    """Returns a checkpoint's weights, which are only those that train."""
    return _as_single_host(_load, folder / str(step)).params


def _as_single_host(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function out of sight of the other hosts.

    Only the first host saves and restores, so Orbax must not know of the others.
    """
    if hosts.count() == 1:
        return function(*arguments)
    return worker_process.call(function, *arguments)


def _latest_step(folder: epath.Path) -> int | None:
    with _checkpointer(folder) as checkpointer:
        latest = checkpointer.latest
        return None if latest is None else latest.step


def _save(folder: epath.Path, step: int, items: dict[str, Any], keep: Collection[int]) -> None:
    try:
        with _without_tracebacks(), _checkpointer(folder, keep) as checkpointer:
            checkpointer.save_checkpointables(step, items, force=True)
    except Exception as error:
        with contextlib.suppress(Exception):
            _checkpointer(folder).close()  # A new checkpointer clears away what was half written.
        raise storage.write_failure(f"Cannot save step {step} in {folder}", error) from error


def _prune(folder: epath.Path, keep: Collection[int]) -> None:
    with _checkpointer(folder) as checkpointer:
        for checkpoint in checkpointer.checkpoints[:-1]:
            if checkpoint.step not in keep:
                checkpoint.path.rmtree()


def _load(path: epath.Path) -> _Checkpoint:
    try:
        items = ocp.load_checkpointables(path, {"state": None, "history": None})
        state = {name: _in_todays_format(tree) for name, tree in items["state"].items()}
        params = state["params"]
        moments = {name: state[name] for name in _ADAM_MOMENTS}
        return _Checkpoint(params, moments, History(**items["history"]))
    except Exception as error:
        cause = first_line(error)[:_MAX_QUOTED_CHARACTERS]
        raise UserError(
            f"The checkpoint {path} is damaged ({cause}). Restore it, or "
            "move it away to resume from an earlier one."
        ) from error


def _in_todays_format(params: Params) -> Params:
    weights = formats.upgrade_weights(flatten_dict(params, sep="."))
    return unflatten_dict(weights, sep=".")


def _checkpointer(folder: epath.Path, keep: Collection[int] = ()) -> ocp.training.Checkpointer:
    """Returns a checkpointer that preserves the latest step and those in `keep`."""
    policies = ocp.training.preservation_policies
    policy = policies.AnyPreservationPolicy([policies.LatestN(1), policies.CustomSteps(list(keep))])
    return ocp.training.Checkpointer(
        folder, preservation_policy=policy, cleanup_tmp_directories=True
    )


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Silences the tracebacks that Orbax prints when a write fails.

    It logs the failure before it raises it, and each write under way then complains too. Those may
    do so at any later time, so the filters are removed only if the block succeeds.
    """
    loggers = [logging.getLogger("absl"), logging.getLogger("asyncio")]
    previous_hook = sys.unraisablehook

    def is_below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def ignore_closed_loop(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = ignore_closed_loop
    for logger in loggers:
        logger.addFilter(is_below_error)
    yield
    for logger in loggers:
        logger.removeFilter(is_below_error)
    sys.unraisablehook = previous_hook
