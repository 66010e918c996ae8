"""Work in a second process, which knows of no other host and no accelerator.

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
_STOPS = {signal.SIGINT, signal.SIGTERM}


def call(function: Callable[..., T], *arguments: Any) -> T:
    """The function must stand at the top of a module, and all else must pickle."""
    helper = _helper()
    try:
        pickle.dump((function, arguments), helper.stdin, pickle.HIGHEST_PROTOCOL)
        helper.stdin.flush()
        outcome = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        _helper.cache_clear()
        raise RunError(
            f"The process that handles checkpoints ended with the status {helper.wait()}. "
            "Earlier checkpoints are whole. Run the same command again."
        ) from error
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@functools.cache
def _helper() -> Any:
    """It ends when its input does, and so with this process.

    A signal to stop often goes to both. It must still save then, so it inherits them as blocked.
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for an answer.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*arguments)
        except Exception as error:  # It may not pickle, so only its words go back.
            outcome = error if type(error) in (UserError, RunError) else RunError(repr(error))
        pickle.dump(outcome, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    _serve()
