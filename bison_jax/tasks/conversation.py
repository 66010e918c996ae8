"""A chat, which keeps its history in the form that the task's models are trained on."""

from collections.abc import Generator


class Source(str):
    """A text for the model."""


# A conversation yields a prompt and is sent what the user types, or yields a `Source` and is sent
# the model's answer. When it returns, a new one begins.
Conversation = Generator[str | Source, str, None]


def without_history(columns: list[str]) -> Conversation:
    """Each source stands alone, with a prompt for each of its columns."""
    cells = []
    for column in columns:
        cells.append((yield column))
    yield Source(" ".join(filter(None, cells)))
