"""Traces a few steps, for TensorBoard's profile tab or Perfetto."""

import contextlib
import os
from collections.abc import Callable

import jax
from etils import epath

from bison_jax.runtime import hosts

_SKIPPED_STEPS = 5  # The first steps are mostly compilation.


class Profiler(contextlib.ExitStack):
    """Traces `count` steps on the first host, from shortly after `step`. Closing ends the trace."""

    def __init__(self, workdir: epath.Path, step: int, count: int) -> None:
        super().__init__()
        self._folder = os.fspath(workdir)
        self._is_enabled = count > 0 and hosts.index() == 0
        self._start_step = step + _SKIPPED_STEPS
        self._stop_step = self._start_step + count

    def before(self, step: int, wait: Callable[[], object]) -> None:
        """Starts or stops the trace if it is due. `wait` returns when earlier steps are done."""
        if not self._is_enabled:
            return
        if step == self._start_step:
            wait()
            self.enter_context(jax.profiler.trace(self._folder, create_perfetto_trace=True))
        elif step == self._stop_step:
            wait()
            self.close()
