"""Orbax checkpoints in `state/STEP`: the latest, to resume from, and the best."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from orbax.checkpoint import v1 as ocp

from bison_jax import formats
from bison_jax.errors import UserError, first_line
from bison_jax.models.layers import Params
from bison_jax.runtime import aside, hosts, storage
from bison_jax.training.running.step import TrainState
from bison_jax.training.workdir.history import History

_MOMENTS = ("mu", "nu")  # Adam's
T = TypeVar("T")


def latest_step(folder: epath.Path) -> int | None:
    return _alone(_latest_step, folder) if folder.exists() else None


def save(
    folder: epath.Path, step: int, state: TrainState, history: History, keep: Collection[int]
) -> None:
    """Of the earlier checkpoints, only those in `keep` stay."""
    # The saved form has names of our own, so that it outlives changes to Optax's classes.
    saved = {"params": state.params, **{m: optax.tree.get(state.optimizer, m) for m in _MOMENTS}}
    _alone(_save, folder, step, {"state": saved, "history": dataclasses.asdict(history)}, keep)


def prune(folder: epath.Path, keep: Collection[int]) -> None:
    """Orbax prunes as it saves, but a scoring after the last save may find a new best."""
    _alone(_prune, folder, keep)


def restore(
    folder: epath.Path, step: int, optimizer: optax.GradientTransformation
) -> tuple[TrainState, History]:
    """The state as NumPy arrays, which fit any number of devices."""
    params, moments, history = _alone(_load, folder / str(step))
    blank = jax.eval_shape(optimizer.init, params)
    return TrainState(params, optax.tree.set(blank, count=np.int32(step), **moments)), history


def trained_params(folder: epath.Path, step: int) -> Params:
    return _alone(_load, folder / str(step))[0]


def _alone(function: Callable[..., T], *arguments: Any) -> T:
    """Only the first host saves and restores, so Orbax must not know of the others."""
    return function(*arguments) if hosts.count() == 1 else aside.call(function, *arguments)


def _latest_step(folder: epath.Path) -> int | None:
    with _checkpointer(folder) as checkpointer:
        return checkpointer.latest and checkpointer.latest.step


def _save(folder: epath.Path, step: int, items: dict[str, Any], keep: Collection[int]) -> None:
    try:
        with _without_tracebacks(), _checkpointer(folder, keep) as checkpointer:
            checkpointer.save_checkpointables(step, items, force=True)
    except Exception as error:
        with contextlib.suppress(Exception):
            _checkpointer(folder).close()  # which clears away what was written
        raise storage.write_failure(f"Cannot save step {step} in {folder}", error) from error


def _prune(folder: epath.Path, keep: Collection[int]) -> None:
    with _checkpointer(folder) as checkpointer:
        for checkpoint in checkpointer.checkpoints[:-1]:
            if checkpoint.step not in keep:
                checkpoint.path.rmtree()


def _load(path: epath.Path) -> tuple[Params, dict[str, Params], History]:
    try:
        items = ocp.load_checkpointables(path, {"state": None, "history": None})
        saved = {name: _in_todays_format(tree) for name, tree in items["state"].items()}
        return saved["params"], {m: saved[m] for m in _MOMENTS}, History(**items["history"])
    except Exception as error:
        raise UserError(
            f"The checkpoint {path} is damaged ({first_line(error)[:300]}). Restore it, or "
            "move it away to resume from an earlier one."
        ) from error


def _in_todays_format(params: Params) -> Params:
    return unflatten_dict(formats.todays_weights(flatten_dict(params, sep=".")), sep=".")


def _checkpointer(folder: epath.Path, keep: Collection[int] = ()) -> ocp.training.Checkpointer:
    policies = ocp.training.preservation_policies
    policy = policies.AnyPreservationPolicy([policies.LatestN(1), policies.CustomSteps(list(keep))])
    return ocp.training.Checkpointer(
        folder, preservation_policy=policy, cleanup_tmp_directories=True
    )


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Orbax logs a failed write before it raises it, and each write under way then complains too.

    Those may do so at any later time, so after a failure the filters stay.
    """
    previous, logs = sys.unraisablehook, [logging.getLogger(name) for name in ("absl", "asyncio")]

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def hook(report: Any) -> None:
        if str(report.exc_value) != "Event loop is closed":
            previous(report)

    sys.unraisablehook = hook
    for log in logs:
        log.addFilter(is_no_error)
    yield
    for log in logs:
        log.removeFilter(is_no_error)
    sys.unraisablehook = previous
