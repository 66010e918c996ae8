"""Records whose values have parts: objects, lists and the turns of a chat."""

from typing import Any

from bison_jax.data import columns
from bison_jax.data.examples import Request

_DEPTH = 8
_CHATS = ("messages", "conversations", "conversation")
_ANSWERING = ("assistant", "gpt", "model", "bot")


def with_paths(record: dict[str, Any], depth: int = _DEPTH) -> dict[str, Any]:
    """Adds each inner field under its path, as in "translation.en"."""
    inner = {
        f"{name}.{path}": part
        for name, value in record.items()
        if isinstance(value, dict) and depth
        for path, part in with_paths(value, depth - 1).items()
    }
    return record | inner | record if inner else record


def with_chat(record: dict[str, Any], request: Request) -> dict[str, Any]:
    """The last answer is the target, and the turns before it are the source."""
    turns = next((x for name, x in record.items() if columns.folded(name) in _CHATS), None)
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return record
    roles = [str(turn.get("role", turn.get("from"))).lower() for turn in turns]
    last = max((i for i, role in enumerate(roles) if role in _ANSWERING), default=len(turns))
    if request.target is None:  # A chat that ends in a question is all source.
        return record | {request.source: turns[:-1] if last == len(turns) - 1 else turns}
    return record | {request.source: turns[:last], request.target: turns[last : last + 1]}


def content(value: object) -> object:
    """The text of a chat's turn, which may be a list of parts. Any other value is itself."""
    if isinstance(value, dict):
        for speaker, text in (("role", "content"), ("from", "value"), ("type", "text")):
            if speaker in value and text in value:
                return value[text]
    return value
