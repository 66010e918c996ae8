"""Handles records whose values have parts: objects, lists and the turns of a chat."""

from typing import Any

from bison_jax.data import columns
from bison_jax.data.examples import ReadRequest, Record

_MAX_DEPTH = 8
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ANSWERING_ROLES = ("assistant", "gpt", "model", "bot")
# An object that has both keys of a pair is a turn, or a part of one. The second key has its text.
_TURN_KEYS = (("role", "content"), ("from", "value"), ("type", "text"))


def add_inner_fields(record: Record, depth: int = _MAX_DEPTH) -> Record:
    """Returns the record with each inner field added under its path, as in "translation.en".

    A key of the record itself wins over a path that is spelled the same.
    """
    if depth == 0:
        return record
    inner_fields = {}
    for name, value in record.items():
        if isinstance(value, dict):
            for inner_path, inner_value in add_inner_fields(value, depth - 1).items():
                path = f"{name}.{inner_path}"
                if path not in record:
                    inner_fields[path] = inner_value
    return record | inner_fields if inner_fields else record


def add_chat_columns(record: Record, request: ReadRequest) -> Record:
    """Returns the record with a source and a target that are made from its chat, if it has one.

    The last answer is the target, and the turns before it are the source.
    """
    turns = _chat_turns(record)
    if turns is None:
        return record
    last_answer = _last_answer_index(turns)
    if request.target is None:
        # A chat that ends in a question is all source.
        ends_in_answer = last_answer == len(turns) - 1
        return record | {request.source: turns[:-1] if ends_in_answer else turns}
    return record | {
        request.source: turns[:last_answer],
        request.target: turns[last_answer : last_answer + 1],
    }


def turn_content(value: object) -> object:
    """Returns the text of a chat's turn, which may be a list of parts. Other values stay as is."""
    if isinstance(value, dict):
        for kind_key, text_key in _TURN_KEYS:
            if kind_key in value and text_key in value:
                return value[text_key]
    return value


def _chat_turns(record: Record) -> list[dict[str, Any]] | None:
    """Returns the value of the first column that is named like a chat, if it is a list of turns."""
    for name, value in record.items():
        if columns.normalize_name(name) in _CHAT_COLUMNS:
            is_chat = isinstance(value, list) and all(isinstance(turn, dict) for turn in value)
            return value if is_chat else None
    return None


def _last_answer_index(turns: list[dict[str, Any]]) -> int:
    """Returns the index of the last turn that answers, or the number of turns if none does."""
    for index in reversed(range(len(turns))):
        turn = turns[index]
        role = turn.get("role", turn.get("from"))
        if str(role).lower() in _ANSWERING_ROLES:
            return index
    return len(turns)
