"""Shares an output's log-probabilities out among the top-level fields of its record.

An export copies this module into its bison.py.
"""

from collections.abc import Callable, Iterable, Sequence

from bison_jax.records.assembling import entries_of
from bison_jax.records.schema import ANY_KEY, KEY, Schema
from bison_jax.text.codes import token_of


def scores_by_key(
    keys: Iterable[str],  # of the record as it was assembled
    codes: Sequence[int],
    log_probs: Sequence[float],  # with the closing token's
    first_token: int,
    schema: Schema,
    decode: Callable[[list[int]], str],
) -> dict[str, float]:
    """Returns for each key the sum over its tokens, and over those that ended its values.

    A key that was not written, but has a default, gets the closing token's.
    """
    starts = [index for index, code in enumerate(codes) if token_of(code) >= first_token]
    ends = [*starts[1:], len(codes)]
    entries = entries_of(codes, first_token, schema, decode)

    indices_by_key: dict[str | int, set[int]] = {}
    spelt_key = ""
    for entry, start, end in zip(entries, starts, ends, strict=False):
        path = entry.field.path
        if path == (ANY_KEY,) and entry.field.kind == KEY:
            spelt_key = entry.text
        if path:
            key = spelt_key if path[0] == ANY_KEY else path[0]
            indices_by_key.setdefault(key, set()).update(range(start, end + 1))

    scores = {}
    for key in keys:
        indices = indices_by_key.get(key, {len(codes)})
        scores[key] = sum(log_probs[index] for index in sorted(indices))
    return scores
