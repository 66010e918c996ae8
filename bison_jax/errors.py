"""Defines the errors that a user is meant to read, and helps to word them."""

import difflib
from collections.abc import Collection, Iterable


class UserError(Exception):
    """The user's input has a mistake. The message names the place and the cure."""


class RunError(RuntimeError):
    """A run could not go on, though its input was in order."""


class Stopped(KeyboardInterrupt):
    """A signal ended a run, which can be resumed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Run the same command again to resume.")
        self.signal_number = signal_number


def suggest(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice nearest to `name`, or else lists them all."""
    choices = list(choices)
    nearest = difflib.get_close_matches(name, choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuses a value that is not among the choices. The message calls the setting `name`."""
    if value not in choices:
        raise UserError(f"{name} cannot be {value!r}. {suggest(str(value), choices)}")


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether the error says that the host or a device ran out of memory."""
    if isinstance(error, MemoryError):
        return True
    # XLA has no class for this error, and says so only in the message.
    return isinstance(error, (RuntimeError, ValueError)) and "RESOURCE_EXHAUSTED" in str(error)


def first_line(error: BaseException) -> str:
    """Returns the gist of another library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return lines[0].rstrip(".")
