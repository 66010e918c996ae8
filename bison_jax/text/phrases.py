"""A phrase is a run of the targets' tokens that nearly always stand together, as a JSON key does.

Each becomes one added token, so it takes one step to write and cannot be misspelt.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bison_jax.text.codes import token_of
from bison_jax.text.privacy import MIN_SOURCES_TO_SAVE

Phrase = tuple[int, ...]  # of codes

_MAX_PHRASES = 500
_MIN_OCCURRENCES = 5  # of a pair
_MIN_SHARE_IN_PAIR = 0.9  # of the occurrences of a pair's rarer member
_SEPARATOR = -1  # stands between two targets
_CODE_RANGE = 2**32  # Every code is below this, so a pair fits into one int64.


class _JoinedTargets(NamedTuple):
    """These arrays hold all targets end to end. Each has the shape [tokens]."""

    codes: np.ndarray
    rows: np.ndarray  # the row that a code is in
    mergeable: np.ndarray  # whether it may join a phrase there


def learn(
    sources: Sequence[list[int]], targets: Sequence[list[int]], first_token: int
) -> list[Phrase]:
    """Finds phrases by merging pairs of neighbours, the most frequent pair first.

    `first_token` is an id past all other tokens, from which the merged pairs are numbered. Each
    row must be of another source, as privacy.py explains.
    """
    joined = _join_targets(sources, targets)
    phrase_by_token: dict[int, Phrase] = {}
    for token in range(first_token, first_token + _MAX_PHRASES):
        pair = _next_pair(joined)
        if pair is None:
            break
        left, right = pair
        joined = _merge_pair(joined, left, right, token)
        # Either member may be a phrase itself.
        left_codes = phrase_by_token.get(left, (left,))
        right_codes = phrase_by_token.get(right, (right,))
        phrase_by_token[token] = left_codes + right_codes
    # Different pairs can spell the same phrase.
    return list(dict.fromkeys(phrase_by_token.values()))


def _join_targets(sources: Sequence[list[int]], targets: Sequence[list[int]]) -> _JoinedTargets:
    """Joins the targets. A token that its row's source has is copied, and so is not mergeable."""
    codes = []
    rows = []
    mergeable = []
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        copyable = {token_of(code) for code in source}
        codes += [*target, _SEPARATOR]
        rows += [row] * (len(target) + 1)
        mergeable += [token_of(code) not in copyable for code in target]
        mergeable.append(False)
    return _JoinedTargets(
        np.array(codes, np.int64), np.array(rows, np.int64), np.array(mergeable, bool)
    )


def _next_pair(joined: _JoinedTargets) -> tuple[int, int] | None:
    """Returns the most frequent pair of which one member is seldom without the other, if any."""
    codes, rows, mergeable = joined

    # 1. Count the pairs of neighbours that are mergeable and differ.
    starts = np.flatnonzero(mergeable[:-1] & mergeable[1:] & (codes[:-1] != codes[1:]))
    pair_at_start = codes[starts] * _CODE_RANGE + codes[starts + 1]
    pairs, pair_counts = np.unique(pair_at_start, return_counts=True)

    # 2. Count how often each pair's rarer member occurs at all.
    members = np.stack(np.divmod(pairs, _CODE_RANGE))  # [2, pairs]
    distinct_codes, code_counts = np.unique(codes[mergeable], return_counts=True)
    rarer_counts = code_counts[np.searchsorted(distinct_codes, members)].min(axis=0)

    # 3. Of the pairs that nearly always hold that member, take the first that is safe to save.
    min_counts = np.maximum(_MIN_OCCURRENCES, _MIN_SHARE_IN_PAIR * rarer_counts)
    candidates = np.flatnonzero(pair_counts >= min_counts)
    most_frequent_first = np.argsort(-pair_counts[candidates], kind="stable")
    for index in candidates[most_frequent_first]:
        rows_with_pair = set(rows[starts[pair_at_start == pairs[index]]])
        if len(rows_with_pair) >= MIN_SOURCES_TO_SAVE:
            return int(members[0, index]), int(members[1, index])
    return None


def _merge_pair(joined: _JoinedTargets, left: int, right: int, token: int) -> _JoinedTargets:
    """Returns the targets with `token` in place of each occurrence of the pair."""
    codes = joined.codes.copy()
    mergeable = joined.mergeable.copy()
    starts = np.flatnonzero((codes[:-1] == left) & (codes[1:] == right))
    codes[starts] = token
    mergeable[starts] = True
    remains = np.ones(len(codes), bool)
    remains[starts + 1] = False
    return _JoinedTargets(codes[remains], joined.rows[remains], mergeable[remains])


def prefix_table(phrases: Sequence[Phrase], first_token: int) -> dict[Phrase, int | None]:
    """Maps every phrase to its token, and every other prefix of a phrase to None."""
    prefixes: dict[Phrase, int | None] = {}
    for phrase in phrases:
        for end in range(1, len(phrase)):
            prefixes[phrase[:end]] = None
    for token, phrase in enumerate(phrases, first_token):
        prefixes[phrase] = token
    return prefixes


def substitute(codes: list[int], prefixes: Mapping[Phrase, int | None]) -> list[int]:
    """Replaces phrases by their tokens, from the left and each time the longest that fits."""
    if not prefixes:
        return codes
    shortened = []
    start = 0
    while start < len(codes):
        best_code = codes[start]
        best_end = start + 1
        for end in range(start + 1, len(codes) + 1):
            prefix = tuple(codes[start:end])
            if prefix not in prefixes:
                break
            token = prefixes[prefix]
            if token is not None:
                best_code = token
                best_end = end
        shortened.append(best_code)
        start = best_end
    return shortened
