"""Orbax checkpoints in `state/STEP`: the latest, to resume from, and the best."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from etils import epath
from orbax.checkpoint import v1 as ocp

from bison_jax import hosts
from bison_jax.errors import RunError, UserError, first_line
from bison_jax.training.history import History
from bison_jax.training.step import State

_MOMENTS = ("mu", "nu")  # Adam's


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder

    def latest_step(self) -> int | None:
        # Orbax writes under another name and renames at the end, so a number is a whole save.
        names = (path.name for path in self._entries())
        return max((int(name) for name in names if name.isdigit()), default=None)

    def save(self, step: int, state: State, history: History) -> None:
        items = {"state": _as_saved(state), "history": dataclasses.asdict(history)}
        try:
            with _without_tracebacks(), _alone():
                ocp.save_checkpointables(self._folder / str(step), items)
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            self._remove(lambda name: not name.isdigit())
            raise RunError(
                f"Cannot save step {step} in {self._folder}: {first_line(error)[:300]}. Earlier "
                "checkpoints are whole. Free some disk space and run the same command again."
            ) from error

    def keep_only(self, steps: Collection[int]) -> None:
        """Also clears away what a killed save left behind."""
        self._remove(lambda name: not (name.isdigit() and int(name) in steps))

    def restore(self, step: int, optimizer: optax.GradientTransformation) -> tuple[State, History]:
        """The state as NumPy arrays, which fit any number of devices."""
        path = self._folder / str(step)
        try:
            with _alone():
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

    def _remove(self, unwanted: Callable[[str], bool]) -> None:
        for path in self._entries():
            if unwanted(path.name):
                path.rmtree()

    def _entries(self) -> list[epath.Path]:
        return [path for path in self._folder.glob("*") if path.is_dir()]


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Only the first host saves and restores, so Orbax must not wait for the others."""
    if hosts.count() == 1:
        yield
        return
    context = ocp.Context()
    context.multiprocessing.active_processes = {0}
    # This check, that all hosts name one folder, does not heed `active_processes`.
    check = "orbax.checkpoint.experimental.v1._src.saving.execution._check_directory_consistency"
    with context, mock.patch(check, create=True):
        yield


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


def _as_saved(state: State) -> dict[str, Any]:
    """The saved form has names of our own, so that it outlives changes to Optax's classes."""
    adam = {name: optax.tree.get(state.optimizer, name) for name in _MOMENTS}
    return {"params": state.params, **adam}
