"""Targets that are JSON: their keys, and what is wrong with an output that should be one."""

import collections
import json
from collections.abc import Collection, Sequence
from typing import Any

from bison_jax.text.spelling import FEWEST_ROWS

_FEW = 0.01  # as a share of the rows


def parsed(text: str) -> tuple[Any, set[str]]:
    """An object or a list, and its keys at any depth. For other text it raises ValueError."""
    keys = set[str]()

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a key stands twice")
        keys.update(found)
        return found

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        value = json.loads(text, object_pairs_hook=as_object, parse_constant=refuse)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(value, (dict, list)):
        raise ValueError("it is no object or list")
    return value, keys


def fault(text: str, known_keys: Collection[str]) -> str | None:
    """With no known keys, any will do."""
    try:
        _, keys = parsed(text)
    except ValueError as error:
        return str(error)
    unknown = sorted(keys.difference(known_keys)) if known_keys else []
    return f"training never showed the key {unknown[0]!r}" if unknown else None


def keys_of(targets: Sequence[str]) -> list[str] | None:
    """None unless they are JSON. Empty where rare keys are usual, since those are not saved."""
    allowed, rows = _FEW * len(targets), list[set[str]]()
    for number, target in enumerate(targets, 1):
        try:
            rows.append(parsed(target)[1])
        except ValueError:
            if number - len(rows) > allowed:
                return None
    counts = collections.Counter(key for keys in rows for key in keys)
    common = {key for key, count in counts.items() if count >= FEWEST_ROWS}
    return sorted(common) if sum(not keys <= common for keys in rows) <= allowed else []


def scores(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Any]:
    """In percent: the valid outputs, and for each key the right ones where either side has it."""

    def fields(text: str) -> dict[str, Any]:
        value = None if fault(text, ()) else parsed(text)[0]
        return value if isinstance(value, dict) else {}

    rights = collections.defaultdict[str, list[bool]](list)
    for output, golds in zip(outputs, references, strict=True):
        ours, theirs = fields(output), list(map(fields, golds))
        for key in ours.keys() | theirs[0].keys():
            rights[key].append(any(gold.get(key, ...) == ours.get(key, ...) for gold in theirs))
    valid = 100 * sum(not fault(output, ()) for output in outputs) / len(outputs)
    by_key = {key: round(100 * sum(each) / len(each), 2) for key, each in sorted(rights.items())}
    return {"valid_json": round(valid, 2), "fields": by_key}
