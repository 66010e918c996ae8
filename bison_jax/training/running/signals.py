"""Handles what interrupts training: the time for a save, SIGTERM and Ctrl-C."""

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

# A host's request for a save is a number: one of these two, or the number of a signal, which is
# higher. The highest request of all hosts wins.
_NO_REQUEST = 0
_TIME_IS_UP = 1


class StopSignals:
    """Holds SIGINT and SIGTERM back while there is unsaved work, and else obeys them at once."""

    def __init__(self) -> None:
        self.received: int | None = None  # the signal that this host got
        self.agreed: int | None = None  # the signal that all hosts stop for
        # A host that stopped by itself would keep the others waiting.
        self._needs_agreement = hosts.count() > 1
        self._is_holding = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handles the signals inside the block, and restores the previous handlers after it."""
        previous_handlers = {}
        # Python lets only the main thread handle signals.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Makes a signal only set `received` inside the block, and raise `Stopped` at its end."""
        self._is_holding = True
        try:
            yield
        finally:
            self._is_holding = False
        if self.agreed:
            raise Stopped(self.agreed)
        if self.received and not self._needs_agreement:
            raise Stopped(self.received)

    def ignore(self) -> None:
        """Keeps any further signal from stopping the run."""
        self._is_holding = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Launchers often forward a signal that the process group got too, so a second is no
        # sign of impatience, and must not cost the save.
        self.received = number
        if not self._is_holding and not self._needs_agreement:
            raise Stopped(number)


class SaveRequests:
    """Finds out whether any host wants a save. All hosts learn of it after the same step."""

    def __init__(self, signals: StopSignals, minutes: float) -> None:
        self._signals = signals
        self._deadline = time.monotonic() + 60 * minutes
        # For each recent step, the highest request of all hosts, which is still on the devices.
        self._unread: collections.deque[jax.Array] = collections.deque()
        self._highest_request = _NO_REQUEST

    def poll(self, is_last: bool) -> bool:
        """Tells whether a save is wanted. Every host must call it after each step.

        `is_last` says that a save follows this step in any case.
        """
        request = self._local_request()
        if hosts.count() == 1:
            self._highest_request = request
        else:
            self._unread.append(devices.max_over_hosts(request))
            self._read_requests(is_last)
        if self._highest_request > _TIME_IS_UP:
            self._signals.agreed = self._highest_request
        return self._highest_request != _NO_REQUEST

    def _local_request(self) -> int:
        if self._signals.received:
            return self._signals.received
        if time.monotonic() > self._deadline:
            return _TIME_IS_UP
        return _NO_REQUEST

    def _read_requests(self, is_last: bool) -> None:
        """Reads requests a few steps late, to keep the devices busy, but all before a save."""
        while self._unread:
            is_saving = is_last or self._highest_request != _NO_REQUEST
            if not is_saving and len(self._unread) <= devices.steps_ahead():
                return
            request = int(devices.first_copy(self._unread.popleft()))
            self._highest_request = max(self._highest_request, request)
