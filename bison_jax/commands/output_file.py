"""Opens a command's output, so that an earlier file is replaced only by a complete one.

The rows go to FILE.partial, which becomes FILE at the end. FILE.resume is the journal from which
the same command goes on if it was stopped, and FILE.partial.lock keeps other processes out.
"""

import contextlib
import logging
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TextIO

from bison_jax.errors import RunError, UserError
from bison_jax.runtime import storage

_log = logging.getLogger(__name__)

_STANDARD_OUTPUT_NAMES = ("-", "/dev/stdout", "/dev/fd/1")
_OWNER_READS_AND_WRITES = stat.S_IRUSR | stat.S_IWUSR


class Destination(NamedTuple):
    """Holds the open files of an output."""

    rows: TextIO
    journal: IO[bytes] | None  # Only a regular file has one, as only that can be resumed.

    def discard_old_rows(self) -> None:
        """Removes what a stopped command left in a regular file. Call it before the first row."""
        if self.journal is not None:
            self.rows.truncate()


def is_regular_file(output: str) -> bool:
    """Tells whether an output is a regular file, or will be one once it is written."""
    path = Path(os.path.expanduser(output))
    return output not in _STANDARD_OUTPUT_NAMES and (path.is_file() or not path.exists())


@contextlib.contextmanager
def open_output(output: str, to_bytes: Callable[[], bytes] | None = None) -> Iterator[Destination]:
    """Opens a file, a device, or the standard output for "-".

    If `to_bytes` is given, a file ends up with what that returns, in place of the rows.
    A path that cannot be opened raises UserError, and a write that fails later raises RunError.
    """
    if output in _STANDARD_OUTPUT_NAMES:
        yield Destination(sys.stdout, None)
        return
    path = Path(os.path.expanduser(output))
    is_device = not is_regular_file(output)  # such as a pipe; a folder fails to open
    was_opened = False
    try:
        opening = _open_device(path) if is_device else _open_partial_file(path.resolve(), to_bytes)
        with opening as destination:
            was_opened = True
            yield destination
    except OSError as error:
        if was_opened:
            raise RunError(f"Cannot write {output}: {error.strerror}.") from error
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another path.") from error


@contextlib.contextmanager
def _open_device(path: Path) -> Iterator[Destination]:
    with path.open("w", encoding="utf-8") as rows:
        yield Destination(rows, None)


@contextlib.contextmanager
def _open_partial_file(path: Path, to_bytes: Callable[[], bytes] | None) -> Iterator[Destination]:
    """Opens the partial file and the journal, and moves the former to `path` on success."""
    partial_path = Path(f"{path}.partial")
    journal_path = Path(f"{path}.resume")
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage.write_lock(path, "--output"):
        for work_path in (partial_path, journal_path):
            work_path.touch()
            if path.exists():
                # They become as private as the output, before there is anything in them to read.
                work_path.chmod(path.stat().st_mode | _OWNER_READS_AND_WRITES)
        try:
            # Opening does not empty them, so that a command with a mistake in it wipes nothing.
            with (
                partial_path.open("r+", encoding="utf-8", newline="\n") as rows,
                journal_path.open("rb+") as journal,
            ):
                yield Destination(rows, journal)
                rows.truncate()
            if to_bytes:
                partial_path.write_bytes(to_bytes())
            if path.exists():
                shutil.copymode(path, partial_path)
            partial_path.replace(path)
            journal_path.unlink()
        except BaseException:
            if journal_path.stat().st_size > 0:
                _log.info(
                    "The rows so far are in %s. The same command goes on from there.", partial_path
                )
            for work_path in (partial_path, journal_path):
                if work_path.stat().st_size == 0:
                    work_path.unlink()
            raise
