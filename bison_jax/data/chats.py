"""Makes a source from a chat. Files, the server and `chat` all do that here, and so agree."""

import collections
import logging
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

from bison_jax.config import ChatParts
from bison_jax.data import nested
from bison_jax.data.examples import Replay, Turn
from bison_jax.errors import UserError
from bison_jax.formats import ROW_RULES, RowRules
from bison_jax.records import tool_calls
from bison_jax.records.values import json_text, parse_record

_log = logging.getLogger(__name__)

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
PART_SEPARATOR = "\n"
COLUMNS = ("messages", "conversations", "conversation", "contents", "chat")
SYSTEM_COLUMNS = ("system", "system_prompt")  # Some formats keep that message beside the chat.

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_ROLE_BY_SYNONYM = {
    "developer": SYSTEM,
    "human": USER,
    "ai": ASSISTANT,
    "bot": ASSISTANT,
    "chatbot": ASSISTANT,
    "gpt": ASSISTANT,
    "model": ASSISTANT,
}
_ROLE_OF_A_CALL = "function_call"  # in ShareGPT's format
_TEXT_KEYS = ("text", "value", "content")
_TEXT_TYPES = ("text", "input_text", "output_text")
_MAX_QUOTED_CHARACTERS = 40

# What this share of the chats have in common tells a model nothing, and is left out.
_SHARED_BY = 0.95


def is_turn(value: object) -> TypeGuard[dict[str, Any]]:
    if not isinstance(value, dict):
        return False
    has_role = any(key in value for key in _ROLE_KEYS)
    has_content = any(key in value for key in (*_CONTENT_KEYS, "tool_calls", "function_call"))
    return has_role and has_content


def is_chat(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(is_turn(member) for member in value)


def is_text_part(value: object) -> TypeGuard[dict[str, Any]]:
    """Tells whether this is a part of a message that holds text. Gemini's parts have no type."""
    if not isinstance(value, dict):
        return False
    if "type" not in value:
        return list(value) == ["text"]
    return _type_of(value) in _TEXT_TYPES and any(key in value for key in _TEXT_KEYS)


def read_turns(
    messages: Iterable[dict[str, Any]], place: str, rules: RowRules = ROW_RULES
) -> list[Turn]:
    """Reads messages in any of the usual shapes. Beside a tool call, any text is left out."""
    separator = " " if rules.joins_whole_chats else PART_SEPARATOR
    turns = []
    for number, message in enumerate(messages, 1):
        role = str(_first_value(message, _ROLE_KEYS)).strip().lower()
        content = _first_value(message, _CONTENT_KEYS)
        where = f"{place}, message {number}"
        calls = _calls_in(message, role, content, where) if rules.reads_records else None
        if calls:
            turns.append(Turn(ASSISTANT, json_text(calls), is_call=True))
        else:
            text = content_text(content, where, separator)
            turns.append(Turn(_ROLE_BY_SYNONYM.get(role, role), text))
    return turns


def _calls_in(message: dict[str, Any], role: str, content: object, place: str) -> Any:
    if role == _ROLE_OF_A_CALL and isinstance(content, str):
        message = {"tool_calls": parse_record(content) or content}
    try:
        return tool_calls.in_message(message, content if isinstance(content, list) else [])
    except ValueError as error:
        raise UserError(f"{place}: {error}. Mend it.") from error


def content_text(content: object, place: str, separator: str = PART_SEPARATOR) -> str:
    """Returns the text of a message's content, which may be a list of parts."""
    parts = content if isinstance(content, list) else [content]
    texts = [_part_text(part, place) for part in parts]
    return separator.join(text for text in texts if text)


def split_off_answer(turns: list[Turn], needs_answer: bool) -> tuple[list[Turn], str]:
    """Returns the turns before the last answer, and that answer.

    Unless an answer is needed, a chat that ends in a question is all source. Where the last
    question is answered by a tool call, that is the answer, and not what is said of its result.
    """
    last_question = max((i for i, turn in enumerate(turns) if turn.role == USER), default=0)
    for index in range(last_question, len(turns)):
        if turns[index].is_call:
            return turns[:index], turns[index].text
    for index in reversed(range(len(turns))):
        role = turns[index].role
        if role == ASSISTANT:
            return turns[:index], turns[index].text
        if role != SYSTEM and not needs_answer:
            break
    return turns, ""


def source_of(turns: Sequence[Turn], reading: ChatParts | Replay) -> str:
    """Returns the source that a model reads, to answer the last of these turns."""
    said = [turn for turn in turns if turn.role != SYSTEM]
    if callable(reading):
        return reading(said)
    texts = []
    for turn in turns:
        if turn.role == SYSTEM:
            is_read = reads_system(reading)
        else:
            is_read = reads_earlier_turns(reading) or turn is said[-1]
        if is_read:
            texts.append(turn.text)
    return nested.join_texts(texts)


def reads_system(parts: ChatParts | None) -> bool:
    return parts in ("system", "all")


def reads_earlier_turns(parts: ChatParts | None) -> bool:
    return parts in ("turns", "all")


def parts_that_differ(chats: Sequence[Sequence[Turn]]) -> ChatParts:
    """Returns the parts that tell these chats apart. Each chat stops before its answer."""
    max_odd_count = (1 - _SHARED_BY) * len(chats)
    system_differs = _odd_count([_system_text(chat) for chat in chats]) > max_odd_count
    turns_differ = _odd_count([_earlier_text(chat) for chat in chats]) > max_odd_count
    return _parts(system_differs, turns_differ)


def parts_present(chats: Sequence[Sequence[Turn]]) -> ChatParts:
    """Returns the fewest parts that leave nothing of these chats out."""
    has_system = any(turn.role == SYSTEM and turn.text for chat in chats for turn in chat)
    return _parts(has_system, any(_earlier_text(chat) for chat in chats))


def log_parts(chats: Sequence[Sequence[Turn]], parts: ChatParts, name: str) -> None:
    """Says what becomes of the system messages and of the earlier turns, if there are any."""
    with_system = reads_system(parts)
    with_turns = reads_earlier_turns(parts)
    system_texts = [_system_text(chat) for chat in chats]
    earlier_texts = [_earlier_text(chat) for chat in chats]
    subject = f"The system messages in {name}"
    _log_part(subject, system_texts, with_system, _parts(not with_system, with_turns))
    subject = f"The turns before each chat's last message in {name}"
    _log_part(subject, earlier_texts, with_turns, _parts(with_system, not with_turns))


def _log_part(subject: str, texts: list[str], is_read: bool, opposite: ChatParts) -> None:
    if not any(texts):
        return
    flag = f"--config.data.chat={opposite}"
    if is_read:
        _log.info(f"{subject} are part of the sources. To leave them out, train with {flag}.")
    elif odd_count := _odd_count(texts):
        _log.warning(
            f"{subject} are left out, though they differ in {odd_count} of the {len(texts)} "
            f"chats. If the answers depend on them, train with {flag}."
        )
    else:
        _log.info(f"{subject} are the same in every chat, so they are left out.")


def _parts(with_system: bool, with_earlier_turns: bool) -> ChatParts:
    if with_system:
        return "all" if with_earlier_turns else "system"
    return "turns" if with_earlier_turns else "last"


def _system_text(chat: Sequence[Turn]) -> str:
    return " ".join(turn.text for turn in chat if turn.role == SYSTEM)


def _earlier_text(chat: Sequence[Turn]) -> str:
    said = [turn.text for turn in chat if turn.role != SYSTEM]
    return nested.join_texts(said[:-1])


def _odd_count(texts: list[str]) -> int:
    """Counts the texts that differ from the commonest one in more than their spacing."""
    counts = collections.Counter(" ".join(text.split()) for text in texts)
    return len(texts) - max(counts.values(), default=0)


def _part_text(part: object, place: str) -> str:
    value = _first_value(part, _TEXT_KEYS) if is_text_part(part) else part
    if not isinstance(value, (list, dict)):
        return nested.plain_text(value, place)
    part_type = _type_of(value) if isinstance(value, dict) else ""
    if part_type in _TEXT_TYPES:
        found = "a part without a 'text'"
    elif part_type:
        found = f"a part of the type {part_type[:_MAX_QUOTED_CHARACTERS]!r}"
    else:
        found = "a JSON value"
    raise UserError(f"{place}: it has {found}, and a model reads only text. Give it as text.")


def _type_of(part: dict[str, Any]) -> str:
    return str(part.get("type", "")).strip().lower()


def _first_value(fields: dict[str, Any], keys: Iterable[str]) -> object:
    """Returns the first of these keys' values that is not null, as Parquet has absent ones."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
