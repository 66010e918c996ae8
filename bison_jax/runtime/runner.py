"""The one way onto the devices for all but the train step: a function of one device's examples."""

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

_TAKING = threading.Lock()
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(devices.AXIS)


class Call(NamedTuple):
    """`function(*static, *shared, examples)`, on each of this host's devices."""

    function: Callable[..., Any]
    static: tuple[Hashable, ...]  # Another value is another program.
    shared: tuple[Any, ...]  # trees of which each device gets all, such as the parameters
    examples: Any  # a tree that is split over the devices by its first axis, as the result is

    def program(self, mesh: Mesh | None = None) -> Any:
        structure = jax.tree.structure(self.shared)
        return _program(self.function, self.static, structure, mesh or _own_mesh())


def place(tree: Tree) -> Tree:
    """On every device, so that calls that share it need not send it there."""
    return jax.device_put(tree, NamedSharding(_own_mesh(), WHOLE))


def run(calls: Sequence[Call], lanes: int = 1) -> list[Any]:
    """Their results, on the host. So many run at once, with those of other threads."""

    def result(call: Call) -> Any:
        with _share_of_the_devices(lanes):
            return jax.device_get(call.program()(call.shared, _dealt(call.examples)))

    if min(lanes, len(calls)) <= 1:
        return list(map(result, calls))
    with ThreadPoolExecutor(lanes) as pool:
        return list(pool.map(result, calls))


def compile_ahead(calls: Iterable[Call]) -> None:
    devices.compile_side_by_side(x.program().lower(x.shared, _dealt(x.examples)) for x in calls)


def run_in_batches(call: Call, rows: int) -> Any:
    """For any number of examples, of which a device takes so many at a time.

    The last batch is filled up with zeros, so the result may be longer than the examples.
    """
    size = rows * devices.device_count()
    results = run([call._replace(examples=batch) for batch in _batches(call.examples, size)])
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


@contextlib.contextmanager
def _share_of_the_devices(parts: int) -> Iterator[None]:
    """Threads take turns at them, so that memory does not grow with their number."""
    with contextlib.ExitStack() as held:
        with _TAKING:
            for _ in range(max((most := devices.most_lanes()) // parts, 1)):
                held.enter_context(free_lanes(most))
        yield


@functools.cache
def free_lanes(count: int) -> threading.Semaphore:
    return threading.Semaphore(count)


def _dealt(examples: Tree) -> Tree:
    """Among several hosts, `jit` refuses to split NumPy's arrays over the devices itself."""
    if jax.process_count() == 1:
        return examples
    return jax.device_put(examples, NamedSharding(_own_mesh(), SPLIT))


def _batches(examples: Tree, size: int) -> Iterator[Tree]:
    def part(start: int, whole: np.ndarray) -> np.ndarray:
        some = whole[start : start + size]
        return np.concatenate([some, np.zeros((size - len(some), *some.shape[1:]), some.dtype)])

    for start in range(0, len(jax.tree.leaves(examples)[0]), size):
        yield jax.tree.map(functools.partial(part, start), examples)


@functools.cache
def _own_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (devices.AXIS,))


@functools.lru_cache(maxsize=64)
def _program(
    function: Callable[..., Any], static: tuple[Hashable, ...], structure: Hashable, mesh: Mesh
) -> Any:
    """`structure` is only part of the key, so that programs that are no longer used are freed."""

    def on_one_device(shared: tuple[Any, ...], examples: Any) -> Any:
        return function(*static, *shared, examples)

    # Each device goes through a loop at its own pace, so nothing in it is the same on all.
    mapped = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False
    )
    return jax.jit(mapped, in_shardings=(NamedSharding(mesh, WHOLE), NamedSharding(mesh, SPLIT)))
