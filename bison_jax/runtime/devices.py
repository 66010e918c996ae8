"""Describes the devices, and maps the train step over them.

Unless a name says "all", it means this host's devices. All other programs go through runner.py.
"""

import functools
import os
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bison_jax.runtime import allocator, hosts, mappings
from bison_jax.runtime.arrays import Tree
from bison_jax.runtime.storage import cache_folder

AXIS = "devices"

_MAX_LANES = 8
_USABLE_BYTES_OF_16_GB = 12 * 10**9  # JAX takes three quarters of a GPU's memory.
_TPU_LENGTH_STEP = 128  # A TPU's tiles are this wide, whether they are filled or not.
_GPU_LENGTH_STEP = 64
_LENGTH_STEP_IN_ONE_STREAM = 8  # Its texts are often far shorter than those steps.
_STEPS_AHEAD_ON_ACCELERATORS = 4
_MIN_CAPABILITY_FOR_BFLOAT16 = 8  # NVIDIA's compute capability
_MIN_COMPILE_SECONDS_TO_CACHE = 0.2

# `peak_operations` takes the fastest of a few products of square matrices.
_TIMED_SIZE_ON_CPUS = 768
_TIMED_SIZE_ON_ACCELERATORS = 8192
_TIMED_PRODUCTS_ON_CPUS = 50  # Each is so brief that a few in a row may all be disturbed.
_TIMED_PRODUCTS_ON_ACCELERATORS = 8


# Starting.


def start() -> None:
    """Readies this process for training. It must precede all use of devices."""
    # The CPU's back end stays available beside those that JAX_PLATFORMS names.
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")
    allocator.keep_freed_memory()
    hosts.start()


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
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS_TO_CACHE)


# What the devices are like.


def device_count() -> int:
    return jax.local_device_count()


def all_device_count() -> int:
    return jax.device_count()


def platform() -> str:
    return jax.default_backend()


def host_cpu() -> jax.Device | None:
    """Returns the host's CPU device, or None if JAX was started without that back end."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def length_step(platform: str, is_one_stream: bool = False) -> int:
    """Returns the number that sequences are padded to a multiple of.

    In one stream the source and the slots are separate sequences, and each is padded by itself.
    """
    if platform == "cpu":
        return 1
    if is_one_stream:
        return _LENGTH_STEP_IN_ONE_STREAM
    if platform == "tpu":
        return _TPU_LENGTH_STEP
    return _GPU_LENGTH_STEP


def memory_scale(usable_bytes: int | None = None) -> int:
    """Returns how many times a device has the 16 GB that batch sizes are chosen for.

    The result is rounded down to a power of two, and is at least 1. Unless `usable_bytes` is given,
    the first device is asked for its memory.
    """
    if not usable_bytes:
        memory_stats = jax.local_devices()[0].memory_stats() or {}
        usable_bytes = memory_stats.get("bytes_limit", 0)
    scale = 1
    while 2 * scale * _USABLE_BYTES_OF_16_GB <= usable_bytes:
        scale *= 2
    return scale


def steps_ahead() -> int:
    """Returns how many steps the host queues before it waits for one."""
    if platform() == "cpu":
        return 1  # More would only delay Ctrl-C.
    return _STEPS_AHEAD_ON_ACCELERATORS


def max_lanes() -> int:
    """Returns how many programs can run at once. Each is said to take a lane.

    A CPU has several, since XLA spreads only a large product over its cores.
    """
    if platform() != "cpu":
        return 1
    cores_per_device = max(usable_cores() // device_count(), 1)
    return min(cores_per_device, _MAX_LANES)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0)) or 1
    return os.cpu_count() or 1


def compiles_ahead() -> bool:
    """Returns whether programs should be compiled before they are needed.

    An accelerator's host has cores to spare for that. On a CPU it would only delay the first step.
    """
    return platform() != "cpu"


def loops_wait_for_the_host() -> bool:
    """Returns whether each turn of a loop of unknown length waits for the host.

    On a GPU the host launches each kernel, and tests the condition of such a loop.
    """
    return platform() == "gpu"


def fused_attention(dtype: str) -> str | None:
    """Returns the implementation of fused attention to try. On a TPU, XLA does the fusing."""
    if platform() == "gpu" and dtype == "bfloat16":
        return "cudnn"
    return None


@functools.cache
def peak_operations(dtype: str) -> float:
    """Returns the FLOP/s of all devices on a large matrix product, as measured on one."""
    is_cpu = platform() == "cpu"
    size = _TIMED_SIZE_ON_CPUS if is_cpu else _TIMED_SIZE_ON_ACCELERATORS
    matrix = jnp.ones((size, size), dtype)
    precision = "highest" if dtype == "float32" else None
    product = functools.partial(jnp.matmul, precision=precision, preferred_element_type=jnp.float32)
    multiply = jax.jit(product)

    def run_once() -> None:
        multiply(matrix, matrix).block_until_ready()

    repeats = _TIMED_PRODUCTS_ON_CPUS if is_cpu else _TIMED_PRODUCTS_ON_ACCELERATORS
    seconds = min(timeit.repeat(run_once, number=1, repeat=repeats))
    operations = 2 * size**3
    # A host's CPU devices share its cores, so they count as one.
    processor_count = hosts.count() if is_cpu else all_device_count()
    return processor_count * operations / seconds


def bfloat16_speedup() -> float:
    """Returns how many times as fast a large product is in bfloat16 as in float32."""
    try:
        return peak_operations("bfloat16") / peak_operations("float32")
    except RuntimeError:  # XLA may lack this product for the CPU.
        return 0.0


def compute_dtype(setting: str) -> str:
    """Resolves "auto" to bfloat16 where the hardware multiplies in it, and else to float32."""
    if setting != "auto":
        return setting
    if platform() == "tpu" or _gpu_has_bfloat16():
        return "bfloat16"
    return "float32"


def _gpu_has_bfloat16() -> bool:
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))  # such as "8.6"
    major_version = capability.partition(".")[0]
    return major_version.isdigit() and int(major_version) >= _MIN_CAPABILITY_FOR_BFLOAT16


# Running the train step.


def map_all_devices(
    function: Callable[..., Any],
    donate: tuple[int, ...] = (),
    devices: Sequence[jax.Device] | None = None,
) -> Any:
    """Maps the train step. All arrays gain a leading device axis, and sums go over all hosts."""
    return jax.pmap(function, axis_name=AXIS, donate_argnums=donate, devices=devices)


def max_over_hosts(number: int) -> jax.Array:
    """Returns the highest number that any host has given, replicated on the devices.

    It is queued behind the steps under way, so nobody waits until it is read.
    """
    return _max_program()(np.full(device_count(), number, np.int32))


@functools.cache
def _max_program() -> Any:
    return map_all_devices(functools.partial(jax.lax.pmax, axis_name=AXIS))


def replicate(tree: Tree) -> Tree:
    """Copies the host's arrays to every device, with the train step's device axis."""

    def add_device_axis(x: Any) -> np.ndarray:
        return np.broadcast_to(x, (device_count(), *np.shape(x)))

    # Placed by a mapped function, the arrays are sharded just as a step's results are.
    # Any other spelling of the same placement makes the second step compile again.
    place_on_devices = map_all_devices(lambda tree: tree)
    return place_on_devices(jax.tree.map(add_device_axis, tree))


def first_copy(tree: Tree) -> Tree:
    """Returns the first device's copy of a replicated tree, on the host."""

    def copy_first_shard(x: jax.Array) -> np.ndarray:
        # It is copied, because on a CPU a view would keep the buffer from being donated.
        return np.array(x.addressable_data(0)).reshape(x.shape[1:])

    return jax.tree.map(copy_first_shard, tree)
