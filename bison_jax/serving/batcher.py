"""One thread runs the model. Requests that wait for it, and ask for the same, run together."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from bison_jax.serving import limits


class Busy(Exception):
    """The queue is full."""


class Work(NamedTuple):
    kind: Hashable  # Work of one kind has the same function.
    function: Callable[[list[Any]], Sequence[Any]]  # gives a result for each item
    items: list[Any]
    cost: int  # in outputs


_Waiting = tuple[Work, asyncio.Future[Sequence[Any]]]


class Batcher:
    """No request waits for others to arrive: a batch is what came while the last one ran."""

    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []
        self._load = 0  # outputs that wait or are under way
        self._runner: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "model")

    async def results(self, work: Work) -> Sequence[Any]:
        if self._load + work.cost > limits.QUEUE:
            raise Busy(f"More than {limits.QUEUE} outputs would be waiting. Try again shortly.")
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((work, done))
        self._load += work.cost
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run())
        return await done

    async def _run(self) -> None:
        while self._waiting:
            batch, rest, cost = list[_Waiting](), list[_Waiting](), 0
            for work, done in self._waiting:
                fits = work.kind == self._waiting[0][0].kind and cost + work.cost <= limits.OUTPUTS
                (batch if fits else rest).append((work, done))
                cost += work.cost * fits
            self._waiting, works = rest, [work for work, _ in batch]
            outcomes = await asyncio.wrap_future(self._thread.submit(_outcomes, works))
            self._load -= cost
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if not done.cancelled():
                    (done.set_exception if isinstance(outcome, Exception) else done.set_result)(
                        outcome
                    )


def _outcomes(works: list[Work]) -> list[Any]:
    """Each one's results or error. If a batch fails, each runs alone, so that only one fails."""
    try:
        results = iter(works[0].function([item for work in works for item in work.items]))
        return [[next(results) for _ in work.items] for work in works]
    except Exception as error:
        return [error] if len(works) == 1 else [_outcomes([work])[0] for work in works]
