"""SIGTERM and Ctrl-C: held back while there is unsaved work, and else obeyed at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from bison_jax.errors import Stopped


class StopSignals:
    def __init__(self, always_held: bool = False) -> None:
        self.received: int | None = None  # by this host
        self.agreed: int | None = None  # the one that all hosts stop for
        self._always_held = always_held
        self._holding = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # Python lets only the main thread handle signals.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A signal only sets `received` inside, and raises `Stopped` at the end."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if number := self.agreed or (not self._always_held and self.received):
            raise Stopped(number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Launchers often forward a signal that the process group got too, so a second is no
        # sign of impatience, and must not cost the save.
        self.received = number
        if not (self._holding or self._always_held):
            raise Stopped(number)
