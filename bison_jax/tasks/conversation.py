"""A conversation keeps a chat's history in the form that the task's models are trained on.

It is a generator. Either it yields a prompt and is sent what the user types, or it yields a
`SourceText` and is sent the model's answer. When it returns, a new conversation begins.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence

from bison_jax.config import ChatParts
from bison_jax.data import chats, nested
from bison_jax.data.examples import Turn
from bison_jax.errors import UserError


class SourceText(str):
    """This is a text for the model, as opposed to a prompt for the user."""


Conversation = Generator[str | SourceText, str, None]


def without_history(columns: list[str]) -> Conversation:
    """Prompts for each column of one source, which stands alone."""
    cells = []
    for column in columns:
        cell = yield column
        cells.append(cell)
    yield SourceText(nested.join_texts(cells))


def of_chat(parts: ChatParts) -> Conversation:
    """Prompts for those parts of a chat that a model reads."""
    turns = []
    if chats.reads_system(parts):
        system_message = yield "system message (may be empty)"
        turns.append(Turn(chats.SYSTEM, system_message))
    while True:
        message = yield "you"
        turns.append(Turn(chats.USER, message))
        answer = yield SourceText(chats.source_of(turns, parts))
        turns.append(Turn(chats.ASSISTANT, answer))


def replay(begin: Callable[[list[str]], Conversation], turns: Sequence[Turn]) -> str:
    """Plays the turns through a new conversation, and returns the source that they lead to."""
    conversation = begin([])
    with contextlib.suppress(StopIteration):
        expected = next(conversation)
        for number, turn in enumerate(turns, 1):
            expects_model = isinstance(expected, SourceText)
            if expects_model and turn.role != chats.ASSISTANT:
                raise UserError(f"Turn {number} must be the assistant's.")
            if not expects_model and turn.role != chats.USER:
                raise UserError(f"Turn {number} must be the user's: {expected}.")
            expected = conversation.send(turn.text)
        if not isinstance(expected, SourceText):
            raise UserError(f"This model needs one more message from the user: {expected}.")
        return str(expected)
    raise UserError("This conversation has had its final answer. Begin a new one.")
