"""The package's log messages, on standard error and above any progress bar."""

import contextlib
import logging
import os
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import Any, TextIO, cast

from tqdm import auto, tqdm

_SECONDS_A_LINE = 30  # of progress, in a file


def progress(*arguments: Any, **options: Any) -> tqdm:
    """A bar for a terminal or a notebook, and else a line now and then."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return (auto.tqdm if is_watched else _Lines)(*arguments, **options)


def printable(text: str, keep: str = "") -> str:
    """With control characters spelled out, so that a terminal does not obey them."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in keep else c
        for c in text
    )


@contextlib.contextmanager
def to_standard_error() -> Iterator[None]:
    """Shows the messages, unless the caller has set up the "bison_jax" logger already."""
    log, handler = logging.getLogger("bison_jax"), _AboveProgressBars()
    if log.handlers or log.level != logging.NOTSET:
        yield
        return
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    # Libraries put handlers of their own on the root logger, which would repeat each line.
    propagated, log.propagate = log.propagate, False
    try:
        with contextlib.redirect_stderr(cast(TextIO, _Expendable(sys.stderr))):
            yield
    finally:
        log.setLevel(logging.NOTSET)
        log.removeHandler(handler)
        log.propagate = propagated


@contextlib.contextmanager
def silenced(is_silent: bool) -> Iterator[None]:
    """No log and no progress bars, for the hosts after the first. Errors are raised past this."""
    if not is_silent:
        yield
        return
    log = logging.getLogger("bison_jax")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            yield
    finally:
        log.setLevel(level)


def discard(stream: TextIO) -> None:
    """Sends a stream that has lost its reader to nowhere, or Python would complain on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Expendable:
    """A stream whose loss must not stop a run: Ctrl-C ends `tee` before the run has saved."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._giving_up():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._giving_up():
            self._stream.flush()

    @contextlib.contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            discard(self._stream)
        except OSError:
            pass  # A full disk may have room again later.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(level + printable(record.getMessage(), keep="\n"), file=sys.stderr)


class _Lines(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._last_line = time.monotonic()
        options.update(ncols=0, leave=False)
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and time.monotonic() - self._last_line >= _SECONDS_A_LINE:
            self._last_line = time.monotonic()
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        pass
