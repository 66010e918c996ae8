"""Joins several hosts into one run. Each runs the same program, and only the first logs and writes.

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

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

_MEBIBYTE = 2**20
_MIN_MESSAGE_BYTES = 2**12
_MAX_MESSAGE_BYTES = 2**26
# This is true while a host works and the others wait for it, so that it must send them nothing.
_IS_WORKING_ALONE = contextvars.ContextVar("is_working_alone", default=False)


def start() -> None:
    """Joins the other hosts, if the environment names any. It must precede all use of devices."""
    address = os.environ.get("JAX_COORDINATOR_ADDRESS")
    host_count = os.environ.get("JAX_NUM_PROCESSES")
    host_id = os.environ.get("JAX_PROCESS_ID")
    detects_cluster = os.environ.get("BISON_HOSTS") == "auto"
    has_other_hosts = detects_cluster or host_count or host_id
    if has_other_hosts and not jax.distributed.is_initialized():
        _disable_shared_autotuning()
        try:
            if detects_cluster:
                jax.distributed.initialize()
            else:
                jax.distributed.initialize(**_cluster_options(address, host_count, host_id))
        except (RuntimeError, ValueError) as error:
            raise RunError(f"Cannot join the other hosts: {first_line(error)}.") from error
    _check_expected_platform()


def _disable_shared_autotuning() -> None:
    """Keeps GPU hosts from sharing out the tuning of each program, unless the user has chosen.

    They would wait for a host that never compiles the program: only the first writes the
    compilation cache, and each generates by itself.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_gpu_shard_autotuning" not in flags:
        os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {flags}".strip()


def _cluster_options(
    address: str | None, host_count_text: str | None, host_id_text: str | None
) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize` for the environment's values."""
    host_count = _parse_whole_number(host_count_text)
    host_id = _parse_whole_number(host_id_text)
    if not address or host_count is None or host_id is None or host_id >= host_count:
        raise UserError(
            "Several hosts need all of JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES, JAX_PROCESS_ID: "
            "the first host's HOST:PORT, the number of hosts, and this one's from 0. "
            "Set them, or unset them all."
        )
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if _is_loopback(address) else None,
        "process_id": host_id,
        "num_processes": host_count,
        "cluster_detection_method": "deactivate",
    }


def _parse_whole_number(text: str | None) -> int | None:
    if text and text.isdecimal():
        return int(text)
    return None


def _is_loopback(address: str) -> bool:
    host_name = address.rpartition(":")[0].strip("[]")  # An IPv6 address stands in brackets.
    if host_name == "localhost":
        return True
    try:
        return ipaddress.ip_address(host_name).is_loopback
    except ValueError:
        return False


def _check_expected_platform() -> None:
    expected = os.environ.get("BISON_EXPECT_PLATFORM")
    if expected and jax.default_backend() != expected:
        raise RunError(
            f"BISON_EXPECT_PLATFORM is {expected}, but JAX runs on {jax.default_backend()}. "
            "Install bison_jax with its tpu or cuda extra, and end other processes on the device."
        )


def count() -> int:
    """Returns the number of hosts."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    """Returns JAX's index of this host.

    On a pod it follows the topology, and need not be the id that the host joined with.
    """
    return jax.process_index() if jax.distributed.is_initialized() else 0


def on_first(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run on the first host alone. All hosts get its result, or an error."""

    @functools.wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        if count() == 1 or _IS_WORKING_ALONE.get():
            return function(*arguments, **keywords)
        (result,) = _run_and_gather(lambda: function(*arguments, **keywords), worker_count=1)
        return result

    return run


def distribute(function: Callable[[Sequence[Item]], Sequence[T]], items: Sequence[Item]) -> list[T]:
    """Gives each host a share of the items, and returns the results of all items on every host.

    The function must return a result for each item. Of two hosts, the first calls it with the items
    0, 2, 4, ... and the second with 1, 3, 5, ...
    """
    host_count = count()
    if host_count == 1:
        return list(function(items))

    def work_on_share() -> list[T]:
        return list(function(items[index() :: host_count]))

    results_by_host = _run_and_gather(work_on_share, worker_count=host_count)
    results = []
    for item_index in range(len(items)):
        index_in_share, host = divmod(item_index, host_count)
        results.append(results_by_host[host][index_in_share])
    return results


def _run_and_gather(work: Callable[[], T], worker_count: int) -> list[T]:
    """Runs `work` on the first `worker_count` hosts, and returns their results on every host.

    A host that fails sends its error in place of a result, or the others would wait for ever.
    """
    # 1. Do the work.
    payload = b""
    local_error = None
    reset_token = _IS_WORKING_ALONE.set(True)
    try:
        if index() < worker_count:
            payload = pickle.dumps(work())
    except BaseException as error:
        local_error = error
        payload = pickle.dumps(_picklable_error(error))
    _IS_WORKING_ALONE.reset(reset_token)

    # 2. Each worker in turn sends its outcome to all hosts.
    outcomes = [pickle.loads(_broadcast(payload, sender)) for sender in range(worker_count)]

    # 3. If any worker failed, every host raises an error.
    if local_error is not None:
        raise local_error
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def _picklable_error(error: BaseException) -> BaseException:
    """Replaces a library's error, which may not pickle, by one of ours with its text."""
    if type(error) in (UserError, RunError):
        return error
    return RunError(f"Host {index()} failed: {type(error).__name__}: {error}")


def _broadcast(payload: bytes, sender: int) -> bytes:
    """Returns the sender's payload on every host, with padding at its end that pickle ignores."""
    send = functools.partial(multihost_utils.broadcast_one_to_all, is_source=index() == sender)

    # The size goes first, as two numbers, since it may not fit one int32.
    size_message = np.array(divmod(len(payload), _MEBIBYTE), np.int32)
    mebibytes, remainder = send(size_message).tolist()
    size = mebibytes * _MEBIBYTE + remainder

    # Each size of message needs a compiled program, so only a few powers of two are used.
    next_power_of_two = 2 ** size.bit_length()
    message_size = min(max(next_power_of_two, _MIN_MESSAGE_BYTES), _MAX_MESSAGE_BYTES)
    received = []
    for offset in range(0, size, message_size):
        padded = payload[offset : offset + message_size].ljust(message_size)
        message = send(np.frombuffer(padded, np.int32))
        received.append(np.asarray(message).tobytes())
    return b"".join(received)
