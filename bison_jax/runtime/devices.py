"""What the devices are like, and how the train step is mapped over them.

Unless a name says "all", it means this host's devices. All other programs go through runner.py.
"""

import functools
import os
import timeit
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bison_jax.runtime import allocator, hosts, mappings
from bison_jax.runtime.arrays import Tree
from bison_jax.runtime.storage import cache_folder

AXIS = "devices"
_MOST_LANES = 8
_USABLE_OF_16_GB = 12 * 10**9  # JAX takes three quarters of a GPU's memory.


def device_count() -> int:
    return jax.local_device_count()


def all_device_count() -> int:
    return jax.device_count()


def platform() -> str:
    return jax.default_backend()


def start() -> None:
    """Readies this process for training. It must precede all use of devices."""
    # The CPU's back end stays beside those that JAX_PLATFORMS names.
    if (named := jax.config.jax_platforms) and "cpu" not in named.split(","):  # type: ignore[attr-defined]
        jax.config.update("jax_platforms", f"{named},cpu")
    allocator.keep_freed_memory()
    hosts.start()


def length_step(platform: str) -> int:
    """What sequences are padded to a multiple of. A TPU's tiles are 128 wide, used or not."""
    return {"cpu": 1, "tpu": 128}.get(platform, 64)


def memory_scale(limit: int | None = None) -> int:
    """How many times a device, or so many bytes, have the 16 GB that sizes are chosen for.

    It is a power of two.
    """
    limit = limit or (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return 1 << max((limit // _USABLE_OF_16_GB).bit_length() - 1, 0)


def steps_ahead() -> int:
    """How many steps the host queues before it waits for one. On a CPU they only delay Ctrl-C."""
    return 1 if platform() == "cpu" else 4


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def most_lanes() -> int:
    """How many programs can run at once. XLA spreads only a large product over a CPU's cores."""
    if platform() != "cpu":
        return 1
    return min(max(_usable_cores() // device_count(), 1), _MOST_LANES)


def compiles_ahead() -> bool:
    """An accelerator's host has cores to spare. On a CPU that would only delay the first step."""
    return platform() != "cpu"


def loops_wait_for_the_host() -> bool:
    """On a GPU the host launches each kernel, and makes each test of a loop of unknown length."""
    return platform() == "gpu"


def host_cpu() -> jax.Device | None:
    """None where JAX was started without that back end."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def fused_attention(dtype: str) -> str | None:
    """The implementation to try. On a TPU, XLA does the fusing."""
    return "cudnn" if platform() == "gpu" and dtype == "bfloat16" else None


@functools.cache
def peak_operations(dtype: str) -> float:
    """FLOP/s of all devices on a large matrix product, as measured on one."""
    size = 768 if platform() == "cpu" else 8192
    a = jnp.ones((size, size), dtype)
    precision = "highest" if dtype == "float32" else None
    product = jax.jit(functools.partial(jnp.matmul, precision=precision))
    seconds = timeit.repeat(lambda: product(a, a).block_until_ready(), number=1, repeat=8)
    count = hosts.count() if platform() == "cpu" else all_device_count()
    return count * 2 * size**3 / min(seconds)


def compute_dtype(setting: str) -> str:
    """Resolves "auto": bfloat16 where the hardware multiplies in it, else float32."""
    if setting != "auto":
        return setting
    # NVIDIA's GPUs have bfloat16 from compute capability 8.0 on.
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    has_bfloat16 = platform() == "tpu" or (major.isdigit() and int(major) >= 8)
    return "bfloat16" if has_bfloat16 else "float32"


def map_all_devices(
    function: Callable[..., Any],
    donate: tuple[int, ...] = (),
    devices: Sequence[jax.Device] | None = None,
) -> Any:
    """For the train step. All arrays gain a leading device axis, and sums go over all hosts."""
    return jax.pmap(function, axis_name=AXIS, donate_argnums=donate, devices=devices)


def compile_side_by_side(lowered: Iterable[jax.stages.Lowered]) -> None:
    """Calls of these programs then wait for no compiler."""
    with ThreadPoolExecutor(_usable_cores()) as pool:
        for job in [pool.submit(program.compile) for program in lowered]:
            job.result()


@functools.cache
def _highest() -> Any:
    return map_all_devices(functools.partial(jax.lax.pmax, axis_name=AXIS))


def highest_of_hosts(number: int) -> jax.Array:
    """Replicated. It is queued behind the steps under way, so nobody waits until it is read."""
    return _highest()(np.full(device_count(), number, np.int32))


def replicate(tree: Tree) -> Tree:
    """A copy of the host's arrays on every device, with the train step's device axis."""
    stacked = jax.tree.map(lambda x: np.broadcast_to(x, (device_count(), *np.shape(x))), tree)
    # Placed by a mapped function, the arrays are sharded just as a step's results are.
    # Any other spelling of the same placement makes the second step compile again.
    return map_all_devices(lambda tree: tree)(stacked)


def first_copy(tree: Tree) -> Tree:
    """One device's copy of a replicated tree, on the host."""
    # Copied, because on a CPU a view would keep the buffer from being donated.
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a place already."""
    mappings.watch()
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = cache_folder() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home only costs compile time.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
