"""Learns the keys of JSON targets, for a model that spells its JSON out."""

from collections.abc import Sequence

import numpy as np

from bison_jax.text import privacy
from bison_jax.text.strict_json import parse

_MAX_ODD_SHARE = 0.01  # of the targets, that may be no JSON or may hold a rare key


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
