"""Locks a workdir on storage that has no locks.

A lease is a file that its holder rewrites for as long as it lives. It has a random id, the holder's
host name and the time of writing. A lease that has not been rewritten for a minute has lapsed.
"""

import contextlib
import json
import logging
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from bison_jax.errors import RunError, UserError
from bison_jax.runtime import storage

_log = logging.getLogger(__name__)

RENEWAL_SECONDS = 20.0
LAPSE_SECONDS = 60.0
_POLLS_PER_RENEWAL = 10  # while waiting for another's lease to lapse


@contextlib.contextmanager
def held(path: epath.Path) -> Iterator[Callable[[], None]]:
    """Holds the lease at `path` for the length of the block.

    Yields a function that raises if another run has taken over, as after a long pause.
    """
    _wait_for_lapse(path)
    lease_id = secrets.token_hex(8)
    host = socket.gethostname()
    has_ended = threading.Event()

    def write() -> None:
        storage.make_folder(path.parent)
        path.write_text(json.dumps({"id": lease_id, "host": host, "time": time.time()}))

    def confirm() -> None:
        lease = _read(path)
        if "id" in lease and lease["id"] != lease_id:
            raise RunError(f"Another process has taken over {path.parent}, so this one stops.")

    def keep_renewing() -> None:
        while not has_ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The run's next copy reports what is wrong.
                confirm()
                write()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    local_lock = _local_lock(lease_id)
    with local_lock:
        write()
        renewer.start()
        try:
            yield confirm
        finally:
            has_ended.set()
            renewer.join()
            with contextlib.suppress(Exception):
                confirm()  # Another run's lease must stay.
                path.unlink()
    Path(local_lock.lock_file).unlink(missing_ok=True)


def _local_lock(lease_id: str) -> filelock.BaseFileLock:
    """Returns the lock that a lease's holder also takes on its own machine.

    The system's locks die with a process, so there it tells at once whether the holder lives.
    """
    return filelock.FileLock(Path(tempfile.gettempdir(), f"bison-{lease_id}.lock"), timeout=0)


def _read(path: epath.Path) -> dict[str, Any]:
    """Returns the lease, or an empty dict if there is none that can be read."""
    try:
        if not path.exists():
            return {}
        return dict(json.loads(path.read_bytes()))
    except ValueError:  # Drive may show half a file.
        return {}


def _wait_for_lapse(path: epath.Path) -> None:
    """Returns once nobody holds the lease, and raises if its holder proves to be alive."""
    lease = _read(path)
    if not lease:
        return
    refusal = (
        f"Another process is training in {path.parent}, on {lease['host']}. Stop it, or give "
        "another --workdir."
    )

    if lease["host"] == socket.gethostname():
        try:
            with _local_lock(lease["id"]):
                return
        except filelock.Timeout as error:
            raise UserError(refusal) from error

    # The other machine's clock may be ahead of ours, which must not lengthen the wait.
    lapse_time = min(lease["time"], time.time()) + LAPSE_SECONDS
    if time.time() < lapse_time:
        _log.info("Waiting up to a minute, to see whether the last run there is still alive.")
    while time.time() < lapse_time:
        time.sleep(RENEWAL_SECONDS / _POLLS_PER_RENEWAL)
        current_lease = _read(path)
        if current_lease and current_lease != lease:
            raise UserError(refusal)
