"""Keeps a process that compiles many programs for the CPU from crashing.

Each takes a thousand memory mappings or more. Linux allows 65,530 by default, and XLA does not
survive running out. Programs that are dropped here come back from the compilation cache.
"""

import functools
from pathlib import Path
from typing import Any

import jax

_LIMIT, _OWN = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
_USABLE_SHARE = 0.75
_SMALL_SECONDS = 0.1  # Counting takes milliseconds, which is too much after each tiny program.


@functools.cache
def watch() -> None:
    if _LIMIT.exists():
        jax.monitoring.register_event_duration_secs_listener(_after)


def count() -> int:
    return _OWN.read_bytes().count(b"\n")


def _after(event: str, duration_secs: float, **kwargs: Any) -> None:
    is_program = event.endswith("/backend_compile_duration") and duration_secs > _SMALL_SECONDS
    if is_program and count() > _USABLE_SHARE * int(_LIMIT.read_text()):
        jax.clear_caches()
