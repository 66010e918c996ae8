"""HTTP connections that a stalled client cannot hold open."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from bison_jax.serving import limits


class Impatient(H11Protocol):
    """Gives a client a limited time to send a whole request, and to take an answer."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait()

    def on_response_complete(self) -> None:
        self._wait()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _wait(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(limits.STALLED_SECONDS, self._give_up)

    def _give_up(self) -> None:
        cycle = self.cycle
        is_our_turn = cycle and not (cycle.more_body or cycle.response_started)
        if is_our_turn and not self.flow.write_paused:
            self._wait()
        else:
            self.transport.abort()
