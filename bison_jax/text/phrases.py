"""Runs of a target's tokens that nearly always stand together, such as the keys of JSON.

Each becomes one added token, so it takes one step to write and cannot be misspelt.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bison_jax.text.codes import token_of
from bison_jax.text.spelling import FEWEST_ROWS

Phrase = tuple[int, ...]  # of codes

_MOST = 500
_FEWEST_TIMES = 5
_NEARLY_ALWAYS = 0.9
_GAP = -1  # between two targets


def learn(sources: Sequence[list[int]], targets: Sequence[list[int]], first: int) -> list[Phrase]:
    """By merging pairs, the most frequent first. The phrases' tokens are numbered from `first`.

    A token counts only in rows whose source lacks it, so what is copied never joins a phrase.
    """
    codes, rows, counts = list[int](), list[int](), list[bool]()
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        copyable = set(map(token_of, source))
        codes += [*target, _GAP]
        rows += [row] * (len(target) + 1)
        counts += [*(token_of(code) not in copyable for code in target), False]
    text, found = np.array([codes, rows, counts], np.int64), dict[int, Phrase]()
    while len(found) < _MOST and (pair := next(_bound_pairs(*text), None)):
        starts = np.flatnonzero((text[0, :-1] == pair[0]) & (text[0, 1:] == pair[1]))
        text[0, starts], text[2, starts] = first + len(found), True
        text = np.delete(text, starts + 1, axis=1)
        found[first + len(found)] = tuple(x for code in pair for x in found.get(code, (code,)))
    return list(dict.fromkeys(found.values()))


def _bound_pairs(
    codes: np.ndarray, rows: np.ndarray, counts: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Those of which one member is seldom without the other."""
    places = np.flatnonzero(counts[:-1] & counts[1:] & (codes[:-1] != codes[1:]))
    keys = codes[places] << 32 | codes[places + 1]
    pairs, times = np.unique(keys, return_counts=True)
    singles, totals = np.unique(codes[counts > 0], return_counts=True)
    members = np.stack(np.divmod(pairs, 2**32))
    rarer = totals[np.searchsorted(singles, members)].min(axis=0)
    bound = np.flatnonzero(times >= np.maximum(_FEWEST_TIMES, _NEARLY_ALWAYS * rarer))
    for i in bound[np.argsort(-times[bound], kind="stable")]:
        if len(set(rows[places[keys == pairs[i]]])) >= FEWEST_ROWS:  # Else it may be a secret.
            yield int(members[0, i]), int(members[1, i])


def starts_of(phrases: Sequence[Phrase], first: int) -> dict[Phrase, int | None]:
    """Every start of a phrase, with its token if it is a whole one."""
    starts = dict.fromkeys(phrase[:end] for phrase in phrases for end in range(1, len(phrase)))
    return starts | {phrase: token for token, phrase in enumerate(phrases, first)}


def shortened(codes: list[int], starts: Mapping[Phrase, int | None]) -> list[int]:
    """From the left, each time with the longest phrase that fits."""
    if not starts:
        return codes
    found, place = [], 0
    while place < len(codes):
        code, after, end = codes[place], place + 1, place + 1
        while end <= len(codes) and (start := tuple(codes[place:end])) in starts:
            if (token := starts[start]) is not None:
                code, after = token, end
            end += 1
        found.append(code)
        place = after
    return found
