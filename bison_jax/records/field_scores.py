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
    """Returns for each key the sum over its own tokens.

    A key that was not written, but has a default, gets the closing token's.
    """
    starts = [index for index, code in enumerate(codes) if token_of(code) >= first_token]
    ends = [*starts[1:], len(codes)]
    entries = entries_of(codes, first_token, schema, decode)

    sums: dict[str | int, float] = {}
    spelt_key = ""
    for entry, start, end in zip(entries, starts, ends, strict=False):
        path = entry.field.path
        if path == (ANY_KEY,) and entry.field.kind == KEY:
            spelt_key = entry.text
        if path:
            key = spelt_key if path[0] == ANY_KEY else path[0]
            sums[key] = sums.get(key, 0.0) + sum(log_probs[start:end])
    return {key: sums.get(key, log_probs[len(codes)]) for key in keys}
