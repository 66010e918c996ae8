"""A tool call is the record {"name": ..., "arguments": {...}}, and several are a list of those."""

from typing import Any

from bison_jax.records.values import parse_record

_PART_TYPES = ("tool_use", "function_call", "tool_call")


def in_message(message: dict[str, Any], parts: list[Any]) -> Any:
    """Returns the record of the calls that a chat's message makes, or None if it makes none."""
    calls = message.get("tool_calls") or [message.get("function_call")]
    calls = [*(calls if isinstance(calls, list) else [calls]), *map(_in_part, parts)]
    records = [_as_record(call) for call in calls if call]
    if not records:
        return None
    return records[0] if len(records) == 1 else records


def in_output(text: str) -> list[dict[str, Any]]:
    """Returns the calls that an output makes, which are none if it is anything else."""
    record = parse_record(text)
    calls = record if isinstance(record, list) else [record]
    return calls if all(map(_is_call, calls)) else []


def _is_call(record: Any) -> bool:
    if not isinstance(record, dict) or record.keys() != {"name", "arguments"}:
        return False
    return isinstance(record["name"], str) and isinstance(record["arguments"], dict)


def _in_part(part: Any) -> Any:
    """Returns the call that a part of a message is, as Anthropic and Gemini write them."""
    if not isinstance(part, dict):
        return None
    return part if part.get("type") in _PART_TYPES else part.get("functionCall")


def _as_record(call: Any) -> dict[str, Any]:
    """Raises ValueError if the call has no name, or its arguments are no object."""
    if isinstance(call, dict):
        call = call.get("function") or call
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a tool call has no 'name'")
    arguments = call.get("arguments") or call.get("input") or call.get("args") or {}
    if isinstance(arguments, str):
        arguments = parse_record(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments of a tool call are no JSON object")
    return {"name": call["name"], "arguments": arguments}
