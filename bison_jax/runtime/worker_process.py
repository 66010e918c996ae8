"""Calls functions in a second process, which knows of no other host and no accelerator.

It is for Orbax, parts of which number the hosts as JAX does, and parts by the ids that they joined
with. On a pod those differ, and then no setting lets a single host save by itself.
"""

import functools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from bison_jax.errors import RunError, UserError

T = TypeVar("T")

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


def call(function: Callable[..., T], *arguments: Any) -> T:
    """Returns `function(*arguments)`, as the second process computes it.

    The function must stand at the top level of a module. Its arguments and result must pickle.
    """
    worker = _worker()
    try:
        pickle.dump((function, arguments), worker.stdin, pickle.HIGHEST_PROTOCOL)
        worker.stdin.flush()
        outcome = pickle.load(worker.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        _worker.cache_clear()  # The next call starts a new one.
        raise RunError(
            f"The process that handles checkpoints ended with the status {worker.wait()}. "
            "Earlier checkpoints are whole. Run the same command again."
        ) from error
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@functools.cache
def _worker() -> Any:
    """Starts the second process. It ends when its input does, and so with this process."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__]
    # A signal to stop often goes to both processes. The worker must still save then, so it
    # inherits these signals as blocked.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _serve() -> None:
    """Runs in the second process, and answers calls until its input ends."""
    # Only the answers go to standard output. What a library prints goes to standard error.
    answers = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*arguments)
        except Exception as error:
            # A library's error may not pickle, so only its text goes back.
            is_ours = type(error) in (UserError, RunError)
            outcome = error if is_ours else RunError(repr(error))
        pickle.dump(outcome, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    _serve()
