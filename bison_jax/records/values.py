"""Reads and writes JSON so that a number stays as it was written: 1.50 keeps its zero.

An export copies this module into its bison.py.
"""

import json
import math
from typing import Any, NamedTuple

MAX_DEPTH = 32  # What is nested more deeply is no record.


class Number(str):
    """This is the text of a JSON number."""


class Style(NamedTuple):
    """A style is what two texts of the same record, with the same order of keys, can differ in."""

    comma: str = ", "
    colon: str = ": "
    indent: str | None = None  # None puts all on one line.
    escapes_unicode: bool = False
    escapes_slashes: bool = False


USUAL_STYLE = Style()


def parse_record(text: str) -> Any:
    """Returns the object or list that the text holds, or None if it holds anything else."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        record = _DECODER.decode(text)
        _check_value(record, MAX_DEPTH)
    except (ValueError, RecursionError):
        return None
    return record


def python_value(text: str) -> Any:
    """Returns a record in Python's own types, or None if the text is none or Python has none."""
    if parse_record(text) is None:
        return None
    try:
        return json.loads(text, parse_float=_finite_float)
    except ValueError:
        return None


def json_text(value: Any, style: Style = USUAL_STYLE, depth: int = 0) -> str:
    """Returns a value as JSON. What JSON has no type for, such as a date, becomes a string."""
    if isinstance(value, dict):
        members = [
            json_text(str(key), style) + style.colon + json_text(member, style, depth + 1)
            for key, member in value.items()
        ]
        return "{" + _laid_out(members, style, depth) + "}"
    if isinstance(value, (list, tuple)):
        items = [json_text(item, style, depth + 1) for item in value]
        return "[" + _laid_out(items, style, depth) + "]"
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    text = json.dumps(value, ensure_ascii=style.escapes_unicode, default=str)
    return text.replace("/", "\\/") if style.escapes_slashes else text


def _laid_out(parts: list[str], style: Style, depth: int) -> str:
    if style.indent is None or not parts:
        return style.comma.join(parts)
    new_line = "\n" + style.indent * (depth + 1)
    return new_line + (style.comma + new_line).join(parts) + "\n" + style.indent * depth


def _check_value(value: Any, max_depth: int) -> None:
    """Raises ValueError for too deep a nest, and for half a character, which JSON can spell."""
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, (dict, list)):
        if max_depth == 0:
            raise ValueError("it is nested too deeply")
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(part, max_depth - 1)


def _finite_float(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text} is too large")
    return float(text)


def _unique_members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key stands twice")
    return members


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")  # Python would else accept NaN and Infinity.


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_members,
    parse_float=Number,
    parse_int=Number,
    parse_constant=_refuse_constant,
)
