"""A lock for storage that has none: a file that its holder rewrites for as long as it lives."""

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
RENEWAL_SECONDS, LAPSE_SECONDS = 20.0, 60.0


@contextlib.contextmanager
def held(path: epath.Path) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if another run has taken over, as after a long pause."""
    _wait_for_lapse(path)
    own, has_ended = {"id": secrets.token_hex(8), "host": socket.gethostname()}, threading.Event()

    def write() -> None:
        storage.make_folder(path.parent)
        path.write_text(json.dumps(own | {"time": time.time()}))

    def confirm() -> None:
        if _read(path).get("id", own["id"]) != own["id"]:
            raise RunError(f"Another process has taken over {path.parent}, so this one stops.")

    def renew() -> None:
        while not has_ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next copy reports what is wrong.
                confirm()
                write()

    renewing = threading.Thread(target=renew, daemon=True)
    with _sign_of_life(own["id"]):
        write()
        renewing.start()
        try:
            yield confirm
        finally:
            has_ended.set()
            renewing.join()
            with contextlib.suppress(Exception):
                confirm()
                path.unlink()
    Path(_sign_of_life(own["id"]).lock_file).unlink(missing_ok=True)


def _sign_of_life(lease_id: str) -> filelock.BaseFileLock:
    """On the holder's own machine it tells at once, since the system's locks die with a process."""
    return filelock.FileLock(Path(tempfile.gettempdir(), f"bison-{lease_id}.lock"), timeout=0)


def _read(path: epath.Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # Drive may show half a file.
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    return {}


def _wait_for_lapse(path: epath.Path) -> None:
    if not (lease := _read(path)):
        return
    taken = UserError(
        f"Another process is training in {path.parent}, on {lease['host']}. Stop it, or give "
        "another --workdir."
    )
    if lease["host"] == socket.gethostname():
        try:
            with _sign_of_life(lease["id"]):
                return
        except filelock.Timeout as error:
            raise taken from error
    end = min(lease["time"], time.time()) + LAPSE_SECONDS
    if time.time() < end:
        _log.info("Waiting up to a minute, to see whether the last run there is still alive.")
    while time.time() < end:
        time.sleep(RENEWAL_SECONDS / 10)
        if _read(path) not in (lease, {}):
            raise taken
