"""Several hosts as one run. Each runs the same program, and the first alone logs and writes.

With one host every function here is trivial, and nothing looks for a cluster.
"""

import contextvars
import functools
import ipaddress
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from bison_jax.errors import RunError, UserError, first_line

_PLACE = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_MOST_BYTES = 2**26  # in one message
_IS_ALONE = contextvars.ContextVar("is_alone", default=False)  # in work that the others wait for

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


def start() -> None:
    """Joins the other hosts, if the environment names any. It must precede all use of devices."""
    given = [os.environ.get(name) for name in _PLACE]
    is_detected = os.environ.get("BISON_HOSTS") == "auto"
    if (is_detected or any(given[1:])) and not jax.distributed.is_initialized():
        # GPU hosts would share out the tuning of each program, and so wait for one that never
        # compiles it: only the first writes the compilation cache, and each generates by itself.
        if "xla_gpu_shard_autotuning" not in (flags := os.environ.get("XLA_FLAGS", "")):
            os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}".strip()
        try:
            jax.distributed.initialize(**({} if is_detected else _explicit(*given)))
        except (RuntimeError, ValueError) as error:
            raise RunError(f"Cannot join the other hosts: {first_line(error)}.") from error
    expected = os.environ.get("BISON_EXPECT_PLATFORM")
    if expected and jax.default_backend() != expected:
        raise RunError(
            f"BISON_EXPECT_PLATFORM is {expected}, but JAX runs on {jax.default_backend()}. "
            "Install bison_jax with its tpu or cuda extra, and end other processes on the device."
        )


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    """JAX's own. On a pod it follows the topology, and need not be the id that a host joined by."""
    return jax.process_index() if jax.distributed.is_initialized() else 0


def on_first(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run on the first host alone. All hosts get its result, or an error."""

    @functools.wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        if count() == 1 or _IS_ALONE.get():
            return function(*arguments, **keywords)
        return _gathered(lambda: function(*arguments, **keywords), workers=1)[0]

    return run


def shared_out(function: Callable[[Sequence[Item]], Sequence[T]], items: Sequence[Item]) -> list[T]:
    """A result for each item, on all hosts. Each item is worked on by exactly one."""
    if count() == 1:
        return list(function(items))
    shares = _gathered(lambda: list(function(items[index() :: count()])), workers=count())
    return [shares[place % count()][place // count()] for place in range(len(items))]


def _gathered(work: Callable[[], T], workers: int) -> list[T]:
    """The results of the first so many hosts. One that fails says so, or the others would wait."""
    content, failure, token = b"", None, _IS_ALONE.set(True)
    try:
        content = pickle.dumps(work()) if index() < workers else b""
    except BaseException as error:  # It may not pickle, so the others get its words.
        failure, words = error, f"Host {index()} failed: {type(error).__name__}: {error}"
        content = pickle.dumps(error if type(error) in (UserError, RunError) else RunError(words))
    _IS_ALONE.reset(token)
    outcomes = [pickle.loads(_from_host(host, content)) for host in range(workers)]
    for outcome in (failure, *outcomes):
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def _from_host(host: int, content: bytes) -> bytes:
    send = functools.partial(multihost_utils.broadcast_one_to_all, is_source=index() == host)
    high, low = send(np.array(divmod(len(content), 2**20), np.int32)).tolist()
    size = high * 2**20 + low
    # Each size of message is a compiled program, so there are few.
    step, parts = min(max(1 << size.bit_length(), 2**12), _MOST_BYTES), []
    for start in range(0, size, step):
        message = np.frombuffer(content[start : start + step].ljust(step), np.int32)
        parts.append(np.asarray(send(message)).tobytes())
    return b"".join(parts)


def _explicit(address: str | None, hosts: str | None, host: str | None) -> dict[str, Any]:
    numbers = [int(text) for text in (host, hosts) if text and text.isdecimal()]
    if not address or len(numbers) < 2 or numbers[0] >= numbers[1]:
        raise UserError(
            f"Several hosts need all of {', '.join(_PLACE)}: the first host's HOST:PORT, "
            "the number of hosts, and this one's from 0. Set them, or unset them all."
        )
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if _is_loopback(address) else None,
        "process_id": numbers[0],
        "num_processes": numbers[1],
        "cluster_detection_method": "deactivate",
    }


def _is_loopback(address: str) -> bool:
    name = address.rpartition(":")[0].strip("[]")
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
