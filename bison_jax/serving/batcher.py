"""A thread for each lane runs the model. Requests that wait, and ask for the same, run together."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bison_jax.serving import limits

_POLL_SECONDS, _LONGEST_WAIT = 0.001, 0.03
_PATIENCE = 0.5  # the share of a batch's time that its lane may then wait for the next to fill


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
        self._load = 0  # outputs that wait or are under way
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
        while batch := self._next_batch():
            tickets, start = [ticket for ticket, _ in batch], time.monotonic()
            outcomes = await asyncio.wrap_future(self._threads.submit(_outcomes, tickets))
            share, self._load = self._load // self._lanes, self._load - _cost(batch)
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)
            if len(batch) > 1:
                await self._gather(share, _PATIENCE * (time.monotonic() - start))

    async def _gather(self, outputs: int, seconds: float) -> None:
        """Clients that have their answers ask again, and a full batch costs less for each."""
        end = time.monotonic() + min(seconds, _LONGEST_WAIT)
        while _cost(self._waiting) < min(outputs, limits.OUTPUTS) and time.monotonic() < end:
            await asyncio.sleep(_POLL_SECONDS)

    def _next_batch(self) -> list[_Waiting]:
        """A lane's share of the load."""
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
