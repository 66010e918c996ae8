"""Runs each contender in a fresh process, where it has the device and its peak memory to itself."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.workload import Measurement


def run(function: str, *arguments: Any) -> Any:
    """Calls a function of this package, such as "peers.peak", in a new process.

    The function is given by its name, so that this process need not import its libraries.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, arguments).result()


def _call(function: str, arguments: tuple[Any, ...]) -> Any:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    module_name, _, function_name = function.partition(".")
    module = importlib.import_module(f"benchmarks.{module_name}")
    result = getattr(module, function_name)(*arguments)
    if isinstance(result, Measurement) and result.peak_bytes is None:
        result.peak_bytes = _peak_resident_bytes()
    return result


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # There, getrusage also counts what the parent once held.
        status = Path("/proc/self/status").read_text()
        kilobytes = status.split("VmHWM:")[1].split()[0]
        return 1024 * int(kilobytes)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
