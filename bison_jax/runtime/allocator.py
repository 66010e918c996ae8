"""Controls how much freed memory glibc keeps. Other C libraries are left as they are."""

import ctypes
import mmap
import platform
from pathlib import Path

import jax

_IS_GLIBC = platform.libc_ver()[0] == "glibc"

# These are options of `mallopt`, as malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_MAX = -4

_MAX_FREE_BYTES = 2**31
_HEAP_GROWTH_BYTES = 2**26


def keep_freed_memory() -> None:
    """Makes the whole process keep freed memory, or each step on a CPU pages its arrays in anew.

    Only the main thread's heap can keep a block of over 64 MB, so programs are made to start in
    their caller's thread. JAX accepts that setting only before the first use of a device.
    """
    if not _IS_GLIBC:
        return
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_FREE_BYTES - 1)  # The value must fit a C int.
    libc.mallopt(_M_TOP_PAD, _HEAP_GROWTH_BYTES)
    libc.mallopt(_M_MMAP_MAX, 0)  # Large blocks come from the heap too.


def give_back_free_memory() -> None:
    """Gives freed memory, such as the compiler's, back to the system."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


class FreeMemoryCeiling:
    """Bounds the freed memory that is kept.

    It can pile up, since a freed block may be a few bytes too small for its next aligned use.
    """

    def __init__(self, max_free_bytes: int = _MAX_FREE_BYTES) -> None:
        self._max_free_bytes = max_free_bytes
        self._bytes_in_use = 0  # as measured when memory was last given back

    def enforce(self) -> None:
        """Gives freed memory back if the process has grown by more than the bound."""
        if _IS_GLIBC and _resident_bytes() > self._bytes_in_use + self._max_free_bytes:
            give_back_free_memory()
            self._bytes_in_use = _resident_bytes()


def _resident_bytes() -> int:
    page_counts = Path("/proc/self/statm").read_text().split()
    resident_pages = int(page_counts[1])
    return resident_pages * mmap.PAGESIZE
