"""A trace of a few steps, for TensorBoard's profile tab or Perfetto."""

import contextlib
import os
from collections.abc import Callable

import jax
from etils import epath

from bison_jax.runtime import hosts

_SKIPPED = 5  # steps, which are mostly compilation


class Profiler(contextlib.ExitStack):
    def __init__(self, workdir: epath.Path, step: int, count: int) -> None:
        super().__init__()
        self._folder, first = os.fspath(workdir), step + _SKIPPED
        self._steps = range(first, first + count if hosts.index() == 0 else first)

    def before(self, step: int, wait: Callable[[], object]) -> None:
        """`wait` returns when the steps under way are done."""
        if self._steps and step in (self._steps.start, self._steps.stop):
            wait()
            self.close()
            if step == self._steps.start:
                self.enter_context(jax.profiler.trace(self._folder, create_perfetto_trace=True))
