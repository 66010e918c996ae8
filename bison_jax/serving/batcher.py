"""Queues the requests' work, and runs together what waits and asks for the same.

A lane runs one batch at a time, in a thread of its own. A batch is whatever came while the last
one ran, so an idle server keeps no request waiting.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bison_jax.serving import limits

# After a batch of several requests, a lane waits a little for the next batch to fill.
_MAX_FILL_SECONDS = 0.03
_MAX_FILL_SHARE = 0.5  # of the time that the last batch took
_POLL_SECONDS = 0.001


class ServerBusy(Exception):
    """The queue is full."""


class _Abandoned(Exception):
    """Every client of a batch has left."""


class Ticket(NamedTuple):
    """Describes the work of one request."""

    kind: Hashable  # Tickets of one kind have the same function, and so can share a batch.
    function: Callable[[list[Any]], Sequence[Any]]  # gives a result for each item
    items: list[Any]
    cost: int  # in outputs


class _QueueEntry(NamedTuple):
    ticket: Ticket
    future: asyncio.Future[Sequence[Any]]  # receives the ticket's results, or its error


class Batcher:
    """Runs tickets in batches. Only the event loop changes its queue, so it needs no locks."""

    def __init__(self, lanes: int = 1) -> None:
        self._lane_count = lanes
        self._lane_tasks: list[asyncio.Task[None]] = []
        self._threads = ThreadPoolExecutor(lanes, "model")
        self._waiting: list[_QueueEntry] = []
        self._load = 0  # the outputs that wait or are under way
        self._running = threading.local()  # Each lane's thread has its batch here.

    async def results(self, ticket: Ticket) -> Sequence[Any]:
        """Queues the ticket, and returns a result for each of its items once it has run."""
        if self._load + ticket.cost > limits.MAX_QUEUED_OUTPUTS:
            raise ServerBusy(
                f"More than {limits.MAX_QUEUED_OUTPUTS} outputs would be waiting. "
                "Try again shortly."
            )
        entry = _QueueEntry(ticket, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._load += ticket.cost
        self._start_idle_lane()
        try:
            return await entry.future
        except asyncio.CancelledError:  # The client has left.
            if entry in self._waiting:
                self._waiting.remove(entry)
                self._load -= ticket.cost
            raise

    def stop_if_abandoned(self) -> None:
        """A ticket's function calls this now and then. It raises once nobody waits for it."""
        if all(entry.future.cancelled() for entry in self._running.batch):
            raise _Abandoned

    def _run_batch(self, batch: list[_QueueEntry]) -> list[Sequence[Any] | Exception]:
        self._running.batch = batch
        return _run_tickets([entry.ticket for entry in batch])

    def _start_idle_lane(self) -> None:
        self._lane_tasks = [task for task in self._lane_tasks if not task.done()]
        if len(self._lane_tasks) < self._lane_count:
            self._lane_tasks.append(asyncio.create_task(self._run_lane()))

    async def _run_lane(self) -> None:
        """Runs one batch after another, until nothing waits."""
        while self._waiting:
            batch = self._take_batch()
            start = time.monotonic()
            outcomes = await asyncio.wrap_future(self._threads.submit(self._run_batch, batch))
            load_per_lane = self._load // self._lane_count  # with this batch still counted
            self._load -= _total_cost(batch)
            for entry, outcome in zip(batch, outcomes, strict=True):
                _deliver(entry.future, outcome)
            if len(batch) > 1:
                await self._wait_for_batch_to_fill(load_per_lane, time.monotonic() - start)

    def _take_batch(self) -> list[_QueueEntry]:
        """Takes the oldest ticket off the queue, with more of its kind up to one lane's share."""
        max_cost = min(math.ceil(self._load / self._lane_count), limits.MAX_OUTPUTS)
        oldest = self._waiting[0]
        batch = [oldest]
        cost = oldest.ticket.cost
        still_waiting = []
        for entry in self._waiting[1:]:
            if entry.ticket.kind == oldest.ticket.kind and cost + entry.ticket.cost <= max_cost:
                batch.append(entry)
                cost += entry.ticket.cost
            else:
                still_waiting.append(entry)
        self._waiting = still_waiting
        return batch

    async def _wait_for_batch_to_fill(self, expected_cost: int, last_batch_seconds: float) -> None:
        """Waits briefly for the clients that have just got their answers to ask again.

        That pays, because a full batch costs less for each output.
        """
        wanted_cost = min(expected_cost, limits.MAX_OUTPUTS)
        deadline = time.monotonic() + min(_MAX_FILL_SHARE * last_batch_seconds, _MAX_FILL_SECONDS)
        while _total_cost(self._waiting) < wanted_cost and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)


def _total_cost(entries: list[_QueueEntry]) -> int:
    return sum(entry.ticket.cost for entry in entries)


def _run_tickets(tickets: list[Ticket]) -> list[Sequence[Any] | Exception]:
    """Runs the tickets as one batch, and returns the results or the error of each.

    If the batch fails, each ticket runs again alone, so that only the faulty one fails.
    """
    try:
        items = [item for ticket in tickets for item in ticket.items]
        results = iter(tickets[0].function(items))
        outcomes: list[Sequence[Any] | Exception] = []
        for ticket in tickets:
            outcomes.append([next(results) for _ in ticket.items])
        return outcomes
    except Exception as error:
        if len(tickets) == 1:
            return [error]
        return [_run_tickets([ticket])[0] for ticket in tickets]


def _deliver(future: asyncio.Future[Sequence[Any]], outcome: Sequence[Any] | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
