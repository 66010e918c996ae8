"""Shows the package's log messages on standard error, above any progress bar."""

import contextlib
import logging
import os
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import Any, TextIO, cast

from tqdm import auto, tqdm

_SECONDS_BETWEEN_PROGRESS_LINES = 30
_UNPRINTABLE_CATEGORIES = ("Cc", "Cs")  # Unicode's control characters and surrogates


def progress(*arguments: Any, **options: Any) -> tqdm:
    """Returns a progress bar in a terminal or a notebook, and else prints a line now and then."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if is_interactive:
        return auto.tqdm(*arguments, **options)
    return _ProgressLines(*arguments, **options)


def printable(text: str, keep: str = "") -> str:
    """Escapes the control characters that are not in `keep`, so that no terminal obeys them."""
    characters = []
    for character in text:
        if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES and character not in keep:
            characters.append(ascii(character).strip("'"))
        else:
            characters.append(character)
    return "".join(characters)


@contextlib.contextmanager
def to_standard_error() -> Iterator[None]:
    """Shows the messages, unless the caller has set up the "bison_jax" logger already."""
    logger = logging.getLogger("bison_jax")
    if logger.handlers or logger.level != logging.NOTSET:
        yield
        return

    handler = _AboveProgressBars()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    # Libraries put handlers of their own on the root logger, which would repeat each line.
    previous_propagate = logger.propagate
    logger.propagate = False
    try:
        with contextlib.redirect_stderr(cast(TextIO, _ErrorTolerantStream(sys.stderr))):
            yield
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
        logger.propagate = previous_propagate


@contextlib.contextmanager
def silenced(is_silent: bool) -> Iterator[None]:
    """Hides the log and the progress bars, as all hosts but the first do. Errors still pass."""
    if not is_silent:
        yield
        return

    logger = logging.getLogger("bison_jax")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with open(os.devnull, "w") as devnull, contextlib.redirect_stderr(devnull):
            yield
    finally:
        logger.setLevel(previous_level)


def discard(stream: TextIO) -> None:
    """Points a stream that has lost its reader at the null device, or Python complains on exit."""
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, stream.fileno())


class _ErrorTolerantStream:
    """Wraps a stream whose loss must not stop a run: Ctrl-C ends `tee` before the run has saved."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._ignoring_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._ignoring_errors():
            self._stream.flush()

    @contextlib.contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            discard(self._stream)
        except OSError:
            pass  # A full disk may have room again later.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _AboveProgressBars(logging.Handler):
    """Writes messages through tqdm, which draws its bars again below them."""

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage(), keep="\n")
        if record.levelno > logging.INFO:
            message = f"{record.levelname.lower()}: {message}"
        tqdm.write(message, file=sys.stderr)


class _ProgressLines(tqdm):
    """Prints the progress as a whole line now and then, since a file cannot redraw a bar."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._last_line_time = time.monotonic()
        options.update(ncols=0, leave=False)
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is not None:  # tqdm passes a message only to wipe the bar.
            return
        if time.monotonic() - self._last_line_time >= _SECONDS_BETWEEN_PROGRESS_LINES:
            self._last_line_time = time.monotonic()
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        pass
