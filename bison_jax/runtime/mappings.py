"""Keeps a process that compiles many programs for the CPU from crashing.

Each program takes a thousand memory mappings or more. Linux allows 65,530 by default, and XLA does
not survive running out. Programs that are dropped here come back from the compilation cache.
"""

import functools
from pathlib import Path
from typing import Any

import jax

_LIMIT_FILE = Path("/proc/sys/vm/max_map_count")
_MAPPINGS_FILE = Path("/proc/self/maps")  # It has a line for each mapping.
_USABLE_SHARE = 0.75  # of the limit
# Counting takes milliseconds, which is too much after each program that compiles faster than this.
_MIN_COMPILE_SECONDS = 0.1


@functools.cache
def watch() -> None:
    """Checks the mappings after each compilation from here on. A second call does nothing."""
    if _LIMIT_FILE.exists():
        jax.monitoring.register_event_duration_secs_listener(_drop_programs_if_near_limit)


def count() -> int:
    """Returns how many memory mappings this process has."""
    return _MAPPINGS_FILE.read_bytes().count(b"\n")


def _drop_programs_if_near_limit(event: str, duration_secs: float, **kwargs: Any) -> None:
    is_compilation = event.endswith("/backend_compile_duration")
    if not is_compilation or duration_secs <= _MIN_COMPILE_SECONDS:
        return
    limit = int(_LIMIT_FILE.read_text())
    if count() > _USABLE_SHARE * limit:
        jax.clear_caches()
