"""The only module that knows of devices. Steps are written per device and mapped here."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bison_jax.storage import cache_folder

AXIS = "devices"


def device_count() -> int:
    return jax.local_device_count()


def platform() -> str:
    return jax.default_backend()


def compute_dtype(setting: str) -> str:
    """Resolves "auto": bfloat16 where the hardware multiplies in it, else float32."""
    if setting != "auto":
        return setting
    # NVIDIA's GPUs have bfloat16 from compute capability 8.0 on.
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    has_bfloat16 = platform() == "tpu" or (major.isdigit() and int(major) >= 8)
    return "bfloat16" if has_bfloat16 else "float32"


def map_devices(function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Callable[..., Any]:
    """Compiles `function` to run on every device. All arrays gain a leading device axis."""
    return jax.pmap(function, axis_name=AXIS, donate_argnums=donate)


def replicate(tree: Any) -> Any:
    """A copy of the host's arrays on every device."""
    stacked = jax.tree.map(lambda x: np.broadcast_to(x, (device_count(), *np.shape(x))), tree)
    # Placed by a mapped function, the arrays are sharded just as a step's results are.
    # Any other spelling of the same placement makes the second step compile again.
    return map_devices(lambda tree: tree)(stacked)


def first_copy(tree: Any) -> Any:
    """One device's copy of a replicated tree, on the host."""
    # Copied, because on a CPU a view would keep the buffer from being donated.
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a place already."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = cache_folder() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home only costs compile time.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
