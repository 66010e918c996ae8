"""Compiles programs in other threads, while the main one keeps the devices at work."""

import concurrent.futures
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from bison_jax.runtime import allocator, devices


class BackgroundCompiler:
    """Compiles in the order of the requests, and leaves one core to the caller."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(max(devices.usable_cores() - 1, 1), "compiler")
        self._programs: dict[Hashable, Future[jax.stages.Compiled]] = {}

    def request(self, name: Hashable, lower: Callable[[], jax.stages.Lowered]) -> None:
        """Queues the program that `lower` gives, unless one of that name was requested before."""
        if name not in self._programs:
            self._programs[name] = self._pool.submit(_compile, lower)

    def program(self, name: Hashable) -> jax.stages.Compiled | None:
        """Waits for the program of that name. Returns None if it was never requested."""
        future = self._programs.get(name)
        return future.result() if future else None

    def wait(self) -> None:
        concurrent.futures.wait(self._programs.values())

    def close(self) -> None:
        """Drops what has not begun, and waits for the rest, which cannot be interrupted."""
        self._pool.shutdown(cancel_futures=True)


def _compile(lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
    program = lower().compile()
    allocator.give_back_free_memory()
    return program
