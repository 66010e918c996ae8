"""Where `generate` writes: an earlier file is replaced only by a whole one."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, TextIO

from bison_jax.errors import RunError, UserError

_log = logging.getLogger(__name__)


class Destination(NamedTuple):
    rows: TextIO
    journal: IO[bytes] | None  # for a real file, which a second command can finish


@contextlib.contextmanager
def opened(output: str) -> Iterator[Destination]:
    if output in ("-", "/dev/stdout", "/dev/fd/1"):
        yield Destination(sys.stdout, None)
        return
    path = Path(os.path.expanduser(output))
    is_device = path.exists() and not path.is_file()  # such as a pipe; a folder fails below
    is_open = False
    try:
        with _device(path) if is_device else _beside(path.resolve()) as destination:
            is_open = True
            yield destination
    except OSError as error:
        if is_open:
            raise RunError(f"Cannot write {output}: {error.strerror}.") from error
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another path.") from error


@contextlib.contextmanager
def _device(path: Path) -> Iterator[Destination]:
    with path.open("w", encoding="utf-8") as rows:
        yield Destination(rows, None)


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Destination]:
    partial, record = Path(f"{path}.partial"), Path(f"{path}.resume")
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        for file in (partial, record):
            file.touch()
            if path.exists():  # Before there is anything in them to read.
                file.chmod(path.stat().st_mode | 0o600)
        try:
            # Not emptied yet, so that a command with a mistake in it wipes nothing.
            with partial.open("r+", encoding="utf-8") as rows, record.open("rb+") as journal:
                yield Destination(rows, journal)
                rows.truncate()
            if path.exists():
                shutil.copymode(path, partial)
            partial.replace(path)
            record.unlink()
        except BaseException:
            if record.stat().st_size:
                _log.info(
                    "The rows so far are in %s. The same command goes on from there.", partial
                )
            for file in (partial, record):
                if not file.stat().st_size:
                    file.unlink()
            raise


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is the operating system's, so it dies with the process."""
    import filelock

    lock = filelock.FileLock(f"{path}.partial.lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another process is writing {path}. Choose another --output.") from error
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
