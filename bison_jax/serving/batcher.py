"""A thread for each lane runs the model. Requests that wait, and ask for the same, run together."""

import asyncio
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bison_jax.serving import limits

_GATHERING_SECONDS = 0.002


class Busy(Exception):
    """The queue is full."""


class Ticket(NamedTuple):
    kind: Hashable  # Tickets of one kind have the same function.
    function: Callable[[list[Any]], Sequence[Any]]  # gives a result for each item
    items: list[Any]
    cost: int  # in outputs


_Waiting = tuple[Ticket, asyncio.Future[Sequence[Any]]]


class Batcher:
    """A batch is what came while the last one ran. An idle server keeps no request waiting."""

    def __init__(self, lanes: int = 1) -> None:
        self._waiting: list[_Waiting] = []
        self._load = self._running = 0  # outputs that wait or are under way; and the latter
        self._lanes, self._runners = lanes, list[asyncio.Task[None]]()
        self._threads = ThreadPoolExecutor(lanes, "model")

    async def results(self, ticket: Ticket) -> Sequence[Any]:
        if self._load + ticket.cost > limits.QUEUE:
            raise Busy(f"More than {limits.QUEUE} outputs would be waiting. Try again shortly.")
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((ticket, done))
        self._load += ticket.cost
        self._runners = [runner for runner in self._runners if not runner.done()]
        if len(self._runners) < self._lanes:
            self._runners.append(asyncio.create_task(self._run()))
        try:
            return await done
        except asyncio.CancelledError:  # The client has left.
            if (ticket, done) in self._waiting:
                self._waiting.remove((ticket, done))
                self._load -= ticket.cost
            raise

    async def _run(self) -> None:
        while batch := await self._next_batch():
            tickets = [ticket for ticket, _ in batch]
            self._running += (cost := _cost(batch))
            outcomes = await asyncio.wrap_future(self._threads.submit(_outcomes, tickets))
            self._load, self._running = self._load - cost, self._running - cost
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)

    async def _next_batch(self) -> list[_Waiting]:
        """A lane's share of the load. Beside a busy lane it first lets a burst arrive."""
        seen = -1
        while seen < (seen := _cost(self._waiting)) < self._running:
            await asyncio.sleep(_GATHERING_SECONDS)
        most = min(math.ceil(self._load / self._lanes), limits.OUTPUTS)
        batch, rest, cost = list[_Waiting](), list[_Waiting](), 0
        for ticket, done in self._waiting:
            if not batch or (ticket.kind == batch[0][0].kind and cost + ticket.cost <= most):
                batch.append((ticket, done))
                cost += ticket.cost
            else:
                rest.append((ticket, done))
        self._waiting = rest
        return batch


def _cost(batch: list[_Waiting]) -> int:
    return sum(ticket.cost for ticket, _ in batch)


def _outcomes(tickets: list[Ticket]) -> list[Any]:
    """Each one's results or error. If a batch fails, each runs alone, so that only one fails."""
    try:
        results = iter(tickets[0].function([item for ticket in tickets for item in ticket.items]))
        return [[next(results) for _ in ticket.items] for ticket in tickets]
    except Exception as error:
        return [error] if len(tickets) == 1 else [_outcomes([ticket])[0] for ticket in tickets]
