"""What interrupts training: the time for a save, SIGTERM and Ctrl-C."""

import collections
import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

import jax

from bison_jax.errors import Stopped
from bison_jax.runtime import devices, hosts

_TIME_IS_UP = 1  # below any signal's number


class StopSignals:
    """Held back while there is unsaved work, and else obeyed at once."""

    def __init__(self) -> None:
        self.received: int | None = None  # by this host
        self.agreed: int | None = None  # the one that all hosts stop for
        self._always_held = hosts.count() > 1  # One that left alone would keep the others waiting.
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

    def ignore(self) -> None:
        self._holding = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Launchers often forward a signal that the process group got too, so a second is no
        # sign of impatience, and must not cost the save.
        self.received = number
        if not (self._holding or self._always_held):
            raise Stopped(number)


class SaveRequests:
    """Whether any host wants a save. All learn of it after the same step."""

    def __init__(self, signals: StopSignals, minutes: float) -> None:
        self._signals, self._deadline = signals, time.monotonic() + 60 * minutes
        self._unread, self._highest = collections.deque[jax.Array](), 0

    def poll(self, is_last: bool) -> bool:
        """Called after each step. Answers are read late, so that the devices never run dry."""
        own = self._signals.received or (_TIME_IS_UP if time.monotonic() > self._deadline else 0)
        if hosts.count() == 1:
            self._highest = own
        else:
            self._unread.append(devices.highest_of_hosts(own))
        while len(self._unread) > (0 if is_last or self._highest else devices.steps_ahead()):
            self._highest = max(self._highest, int(devices.first_copy(self._unread.popleft())))
        if self._highest > _TIME_IS_UP:
            self._signals.agreed = self._highest
        return self._highest > 0
