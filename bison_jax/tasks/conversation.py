"""A conversation keeps a chat's history in the form that the task's models are trained on.

It is a generator. Either it yields a prompt and is sent what the user types, or it yields a
`SourceText` and is sent the model's answer. When it returns, a new conversation begins.
"""

from collections.abc import Generator


class SourceText(str):
    """This is a text for the model, as opposed to a prompt for the user."""


Conversation = Generator[str | SourceText, str, None]


def without_history(columns: list[str]) -> Conversation:
    """Prompts for each column of one source, which stands alone."""
    cells = []
    for column in columns:
        cell = yield column
        if cell:
            cells.append(cell)
    yield SourceText(" ".join(cells))
