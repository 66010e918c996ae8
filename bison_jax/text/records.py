"""Learns the keys of targets that are JSON, and scores outputs key by key."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from bison_jax.text import privacy
from bison_jax.text.strict_json import fault, parse

_MAX_ODD_SHARE = 0.01  # of the targets, that may be no JSON or may hold a rare key
_ABSENT = object()  # stands for the value of a missing key, which differs from null


def keys_of(targets: Sequence[str], source_numbers: np.ndarray) -> list[str] | None:
    """Returns the keys that an output may have, or None unless the targets are JSON.

    Rare keys are not saved. Where many targets hold one, the list is empty, which allows any key.
    """
    max_odd_targets = _MAX_ODD_SHARE * len(targets)
    key_sets = []
    invalid_count = 0
    for target in targets:
        try:
            _, keys = parse(target)
        except ValueError:
            invalid_count += 1
            if invalid_count > max_odd_targets:
                return None
            keys = set()
        key_sets.append(keys)

    common_keys = privacy.safe_to_save(lambda row: key_sets[row], source_numbers)
    targets_with_rare_keys = sum(not keys.issubset(common_keys) for keys in key_sets)
    if targets_with_rare_keys > max_odd_targets:
        return []
    return sorted(common_keys)


def scores(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Returns the percentage of valid outputs, and for each key that of its right values.

    A key counts where the output or its first reference has it. It is right if any reference
    has the same value for it, or lacks it as the output does.
    """
    is_right_by_key: dict[str, list[bool]] = collections.defaultdict(list)
    for output, targets in zip(outputs, references, strict=True):
        predicted = _members(output)
        golds = [_members(target) for target in targets]
        for key in predicted.keys() | golds[0].keys():
            value = predicted.get(key, _ABSENT)
            is_right = any(gold.get(key, _ABSENT) == value for gold in golds)
            is_right_by_key[key].append(is_right)

    is_valid = [not fault(output, known_keys=()) for output in outputs]
    by_key = {key: _percentage(is_right_by_key[key]) for key in sorted(is_right_by_key)}
    return {"valid_json": _percentage(is_valid), "fields": by_key}


def _members(text: str) -> dict[str, Any]:
    """Returns the object that the text holds, or an empty one if it holds anything else."""
    try:
        value, _ = parse(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _percentage(flags: Sequence[bool]) -> float:
    return round(100 * sum(flags) / len(flags), 2)
