"""The errors that a user is meant to read."""

import difflib
from collections.abc import Collection, Iterable


class UserError(Exception):
    """A mistake in the user's input. The message names the place and the cure."""


class RunError(RuntimeError):
    """A run could not go on, though its input was in order."""


class Stopped(KeyboardInterrupt):
    """A signal ended a run, which can be resumed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Run the same command again to resume.")
        self.signal_number = signal_number


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{name} cannot be {value!r}. {suggest(str(value), choices)}")


def is_out_of_memory(error: BaseException) -> bool:
    is_xla = isinstance(error, (RuntimeError, ValueError)) and "RESOURCE_EXHAUSTED" in str(error)
    return is_xla or isinstance(error, MemoryError)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
