"""Keeps a stalled client from holding an HTTP connection open."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from bison_jax.serving import limits


class StallTimeoutProtocol(H11Protocol):
    """Gives a client a limited time to send a whole request, and to take an answer."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._restart_timer()

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _restart_timer(self) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(limits.STALLED_SECONDS, self._on_timeout)

    def _on_timeout(self) -> None:
        """Drops the connection, unless it is the client that is waiting for the server."""
        cycle = self.cycle  # uvicorn's state of the current request, if there has been one
        is_server_working = cycle is not None and not (cycle.more_body or cycle.response_started)
        if is_server_working and not self.flow.write_paused:
            self._restart_timer()
        else:
            self.transport.abort()
