"""Parses an output that should be JSON, and says what is wrong with it.

An export copies this module into its bison.py.
"""

import json
from collections.abc import Collection
from typing import Any


def parse(text: str) -> tuple[Any, set[str]]:
    """Returns an object or a list, and its keys at any depth. Other text raises ValueError."""
    keys: set[str] = set()

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            raise ValueError("a key stands twice")
        keys.update(members)
        return members

    def refuse_constant(constant: str) -> None:
        # Python would else accept NaN and Infinity.
        raise ValueError(f"{constant} is not JSON")

    try:
        value = json.loads(text, object_pairs_hook=build_object, parse_constant=refuse_constant)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(value, (dict, list)):
        raise ValueError("it is no object or list")
    return value, keys


def fault(text: str, known_keys: Collection[str]) -> str | None:
    """Returns what is wrong with the text, or None. If no keys are known, any key will do."""
    try:
        _, keys = parse(text)
    except ValueError as error:
        return str(error)
    unknown_keys = keys.difference(known_keys)
    if known_keys and unknown_keys:
        return f"training never showed the key {min(unknown_keys)!r}"
    return None
