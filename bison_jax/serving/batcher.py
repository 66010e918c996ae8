"""One thread runs the model. Requests that wait for it, and ask for the same, run together."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bison_jax.serving import limits


class Busy(Exception):
    """The queue is full."""


class Ticket(NamedTuple):
    kind: Hashable  # Tickets of one kind have the same function.
    function: Callable[[list[Any]], Sequence[Any]]  # gives a result for each item
    items: list[Any]
    cost: int  # in outputs


_Waiting = tuple[Ticket, asyncio.Future[Sequence[Any]]]


class Batcher:
    """No request waits for others to arrive: a batch is what came while the last one ran."""

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []
        self._load = 0  # outputs that wait or are under way
        self._runner: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "model")

    async def results(self, ticket: Ticket) -> Sequence[Any]:
        if self._load + ticket.cost > limits.QUEUE:
            raise Busy(f"More than {limits.QUEUE} outputs would be waiting. Try again shortly.")
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((ticket, done))
        self._load += ticket.cost
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        try:
            return await done
        except asyncio.CancelledError:  # The client has left.
            if (ticket, done) in self._waiting:
                self._waiting.remove((ticket, done))
                self._load -= ticket.cost
            raise

    async def _run(self) -> None:
        while self._waiting:
            batch, rest, cost = list[_Waiting](), list[_Waiting](), 0
            for ticket, done in self._waiting:
                fits = (
                    ticket.kind == self._waiting[0][0].kind and cost + ticket.cost <= limits.OUTPUTS
                )
                if fits:
                    batch.append((ticket, done))
                    cost += ticket.cost
                else:
                    rest.append((ticket, done))
            self._waiting, tickets = rest, [ticket for ticket, _ in batch]
            outcomes = await asyncio.wrap_future(self._thread.submit(_outcomes, tickets))
            self._load -= cost
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)


def _outcomes(tickets: list[Ticket]) -> list[Any]:
    """Each one's results or error. If a batch fails, each runs alone, so that only one fails."""
    try:
        results = iter(tickets[0].function([item for ticket in tickets for item in ticket.items]))
        return [[next(results) for _ in ticket.items] for ticket in tickets]
    except Exception as error:
        return [error] if len(tickets) == 1 else [_outcomes([ticket])[0] for ticket in tickets]
