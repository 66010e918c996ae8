"""Orbax checkpoints in `state/STEP`: the latest, to resume from, and the best."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from orbax.checkpoint import v1 as ocp

from bison_jax.errors import UserError, first_line
from bison_jax.runtime import hosts, storage
from bison_jax.training.step import State
from bison_jax.training.workdir.history import History

_MOMENTS = ("mu", "nu")  # Adam's


def latest_step(folder: epath.Path) -> int | None:
    if not folder.exists():
        return None
    with _checkpointer(folder) as checkpointer:
        return checkpointer.latest and checkpointer.latest.step


def save(
    folder: epath.Path, step: int, state: State, history: History, keep: Collection[int]
) -> None:
    """Of the earlier checkpoints, only those in `keep` stay."""
    # The saved form has names of our own, so that it outlives changes to Optax's classes.
    saved = {"params": state.params, **{m: optax.tree.get(state.optimizer, m) for m in _MOMENTS}}
    items = {"state": saved, "history": dataclasses.asdict(history)}
    try:
        with _without_tracebacks(), _checkpointer(folder, keep) as checkpointer:
            checkpointer.save_checkpointables(step, items, force=True)
    except Exception as error:
        with contextlib.suppress(Exception):
            _checkpointer(folder).close()  # which clears away what was written
        raise storage.write_failure(f"Cannot save step {step} in {folder}", error) from error


def prune(folder: epath.Path, keep: Collection[int]) -> None:
    """Orbax prunes as it saves, but a scoring after the last save may find a new best."""
    with _checkpointer(folder) as checkpointer:
        for checkpoint in checkpointer.checkpoints[:-1]:
            if checkpoint.step not in keep:
                checkpoint.path.rmtree()


def restore(
    folder: epath.Path, step: int, optimizer: optax.GradientTransformation
) -> tuple[State, History]:
    """The state as NumPy arrays, which fit any number of devices."""
    path = folder / str(step)
    try:
        with _context():
            items = ocp.load_checkpointables(path, {"state": None, "history": None})
        saved = items["state"]
        moments = {name: saved[name] for name in _MOMENTS}
    except Exception as error:
        raise UserError(
            f"The checkpoint {path} is damaged ({first_line(error)[:300]}). Restore it, or "
            "move it away to resume from an earlier one."
        ) from error
    blank = jax.eval_shape(optimizer.init, saved["params"])
    optimizer_state = optax.tree.set(blank, count=np.int32(step), **moments)
    return State(saved["params"], optimizer_state), History(**items["history"])


def _checkpointer(folder: epath.Path, keep: Collection[int] = ()) -> ocp.training.Checkpointer:
    policies = ocp.training.preservation_policies
    policy = policies.AnyPreservationPolicy([policies.LatestN(1), policies.CustomSteps(list(keep))])
    try:
        return ocp.training.Checkpointer(
            folder, context=_context(), preservation_policy=policy, cleanup_tmp_directories=True
        )
    except NotImplementedError as error:  # An older one cannot leave the other hosts out.
        raise UserError(
            "Several hosts need orbax-checkpoint 0.12.13 or later. Upgrade it."
        ) from error


def _context() -> ocp.Context:
    context = ocp.Context()
    if hosts.count() > 1:  # Only the first saves and restores, so Orbax must wait for no other.
        context.multiprocessing.active_processes = {0}
    return context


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
