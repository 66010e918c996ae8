"""The package's log messages, on standard error and above any progress bar."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm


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
        yield
    finally:
        log.setLevel(logging.NOTSET)
        log.removeHandler(handler)
        log.propagate = propagated


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        tqdm.write(level + record.getMessage(), file=sys.stderr)
