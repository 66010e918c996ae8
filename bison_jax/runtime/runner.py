"""Runs every program but the train step. A program is a function of one device's examples."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bison_jax.runtime import devices
from bison_jax.runtime.arrays import Tree

_REPLICATED = PartitionSpec()
_SPLIT_BY_ROWS = PartitionSpec(devices.AXIS)
_MAX_CACHED_PROGRAMS = 64
# Only one thread takes lanes at a time, or two could each hold some and wait for the rest.
_TAKING_LANES = threading.Lock()


class Call(NamedTuple):
    """Stands for `function(*static, *shared, examples)` on each of this host's devices."""

    function: Callable[..., Any]
    static: tuple[Hashable, ...]  # Another value is another program.
    shared: tuple[Any, ...]  # trees of which each device gets all, such as the parameters
    examples: Any  # a tree that is split over the devices by its first axis, as the result is

    def program(self, mesh: Mesh | None = None) -> Any:
        """Returns the jitted function of `shared` and `examples`, by default for this host."""
        shared_structure = jax.tree.structure(self.shared)
        return _program(self.function, self.static, shared_structure, mesh or _local_mesh())

    def lower(self) -> jax.stages.Lowered:
        return self.program().lower(self.shared, _shard_examples(self.examples))


def place(tree: Tree) -> Tree:
    """Copies a tree to every device, so that the calls that share it need not send it there."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), _REPLICATED))


def as_if_placed(shapes: Tree) -> Tree:
    """Returns what stands for `place` of such arrays, in a call that is only to be compiled."""
    sharding = NamedSharding(_local_mesh(), _REPLICATED)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def run(calls: Sequence[Call], lanes: int = 1) -> list[Any]:
    """Returns the calls' results, on the host.

    At most `lanes` calls run at once, counting those of other threads.
    """

    def run_one(call: Call) -> Any:
        with _holding_share_of_lanes(lanes):
            result = call.program()(call.shared, _shard_examples(call.examples))
            return jax.device_get(result)

    if lanes <= 1 or len(calls) <= 1:
        return [run_one(call) for call in calls]
    with ThreadPoolExecutor(lanes) as pool:
        return list(pool.map(run_one, calls))


def compile_ahead(calls: Iterable[Call]) -> None:
    """Compiles the calls' programs without running them."""
    # One program is compiled while the next is lowered.
    with ThreadPoolExecutor(devices.usable_cores()) as pool:
        futures = [pool.submit(call.lower().compile) for call in calls]
        for future in futures:
            future.result()


def run_in_batches(call: Call, rows_per_device: int) -> Any:
    """Runs a call on any number of examples, and returns the batches' results joined together.

    The last batch is padded with zeros, so the result may be longer than the examples.
    """
    results = run(in_batches(call, rows_per_device))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def in_batches(call: Call, rows_per_device: int) -> list[Call]:
    """Splits a call into calls of one shape."""
    batch_size = rows_per_device * devices.device_count()
    example_count = len(jax.tree.leaves(call.examples)[0])
    calls = []
    for start in range(0, example_count, batch_size):
        batch = _padded_batch(call.examples, start, batch_size)
        calls.append(call._replace(examples=batch))
    return calls


def _padded_batch(examples: Tree, start: int, batch_size: int) -> Tree:
    def cut_and_pad(array: np.ndarray) -> np.ndarray:
        rows = array[start : start + batch_size]
        padding = np.zeros((batch_size - len(rows), *rows.shape[1:]), rows.dtype)
        return np.concatenate([rows, padding])

    return jax.tree.map(cut_and_pad, examples)


@contextlib.contextmanager
def _holding_share_of_lanes(parallel_calls: int) -> Iterator[None]:
    """Holds the share of the host's lanes that falls to one of `parallel_calls` calls.

    With 8 lanes, each of 2 parallel calls holds 4, and a single call holds all. So threads take
    turns at the devices, and memory does not grow with their number.
    """
    with contextlib.ExitStack() as held_lanes:
        with _TAKING_LANES:
            lane_count = devices.max_lanes()
            share = max(lane_count // parallel_calls, 1)
            for _ in range(share):
                held_lanes.enter_context(free_lanes(lane_count))
        yield


@functools.cache
def free_lanes(lane_count: int) -> threading.Semaphore:
    """Returns the one semaphore from which all threads take their lanes."""
    return threading.Semaphore(lane_count)


def _shard_examples(examples: Tree) -> Tree:
    """Splits NumPy's arrays over the devices, which `jit` refuses to do among several hosts."""
    if jax.process_count() == 1:
        return examples
    return jax.device_put(examples, NamedSharding(_local_mesh(), _SPLIT_BY_ROWS))


@functools.cache
def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (devices.AXIS,))


@functools.lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def _program(
    function: Callable[..., Any],
    static: tuple[Hashable, ...],
    shared_structure: Hashable,
    mesh: Mesh,
) -> Any:
    """Maps a function over the mesh, and jits it.

    `shared_structure` is only part of the cache's key, so that programs out of use are freed.
    """

    def on_one_device(shared: tuple[Any, ...], examples: Any) -> Any:
        return function(*static, *shared, examples)

    mapped = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=(_REPLICATED, _SPLIT_BY_ROWS),
        out_specs=_SPLIT_BY_ROWS,
        # Each device goes through a loop at its own pace, so nothing in it is the same on all.
        check_vma=False,
    )
    in_shardings = (NamedSharding(mesh, _REPLICATED), NamedSharding(mesh, _SPLIT_BY_ROWS))
    return jax.jit(mapped, in_shardings=in_shardings)
