"""How much freed memory glibc keeps. Other C libraries are left as they are."""

import ctypes
import mmap
import platform
from pathlib import Path

import jax

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX = -1, -2, -4  # as malloc.h numbers them
_MOST_KEPT = 2**31  # bytes


def keep_freed_memory() -> None:
    """Else each step on a CPU has its arrays paged in anew. It holds for the whole process.

    Only the main thread's heap can keep a block of over 64 MB, so programs are to start in their
    caller's thread. JAX heeds that only before the first use of a device.
    """
    if _IS_GLIBC:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        for option, size in ((_TRIM_THRESHOLD, _MOST_KEPT - 1), (_TOP_PAD, 2**26), (_MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(option, size)


def give_back_free_memory() -> None:
    """Such as the compiler's."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


class Ceiling:
    """Bounds what is kept. A freed block can be a few bytes too small for its next aligned use."""

    def __init__(self, most_kept: int = _MOST_KEPT) -> None:
        self._most_kept, self._in_use = most_kept, 0

    def enforce(self) -> None:
        if _IS_GLIBC and _resident_bytes() > self._in_use + self._most_kept:
            give_back_free_memory()
            self._in_use = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
