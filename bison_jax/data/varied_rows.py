"""Varies the rows of a task that copies much, so that a model learns to copy what it never saw.

A row is a source with [CLS] and [SEP], and a target with its closing [SEP]. Each time it is seen,
it is varied anew. It never outgrows the shape of its batch.
"""

import collections
import difflib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bison_jax.text.codes import GLUED, form_of, token_of

Row = tuple[np.ndarray, np.ndarray]
Shape = tuple[int, int]  # the most tokens that the source and the target may have
Variation = Callable[[Row, Shape, np.random.Generator], Row]
Column = Sequence[Any]  # the codes of each text
MakeVariation = Callable[[Column, Column], Variation]  # from the sources and the targets

_ROWS_FOR_THE_POOL = 2000
_SHARE_THAT_NEEDS_NO_EDIT = 0.15
_SHARE_OF_RARE_WORDS_SWAPPED = 0.2
_MAX_ROWS_OF_A_RARE_TOKEN = 2
_SHARE_WITH_OTHER_LETTERS = 0.7
_MIN_SHARED_LETTERS = 5
# The letters near either end of a stem often decide the form, so they stay.
_LETTERS_KEPT_AT_START = 1
_LETTERS_KEPT_AT_END = 2


def for_edits(sources: Column, targets: Column) -> Variation:
    """Shows some targets as their own sources, and swaps rare tokens that are copied or deleted."""
    row_counts: collections.Counter[int] = collections.Counter()
    copied: set[int] = set()
    for row in sampled_rows(sources):
        row_counts.update(set(sources[row]) | set(targets[row]))
        copied.update(set(sources[row][1:-1]) & set(targets[row]))
    rare = {code for code, count in row_counts.items() if count <= _MAX_ROWS_OF_A_RARE_TOKEN}
    # A token gives way to one of its form, so that a name stays a name, and a piece a piece.
    pools = collections.defaultdict(list)
    for code in sorted(rare & copied):
        pools[form_of(code)].append(code)

    def vary(row: Row, shape: Shape, random: np.random.Generator) -> Row:
        source, target = row
        width, _ = shape
        if random.random() < _SHARE_THAT_NEEDS_NO_EDIT and 1 < len(target) < width:
            source = np.concatenate([source[:1], target[:-1], source[-1:]])
        # If only copied tokens were swapped, a model would learn to keep each word that is new.
        swappable = set(source[1:-1].tolist()) & set(target.tolist()) | _deleted(source, target)
        for code in sorted(swappable & rare):
            pool = pools.get(form_of(code))
            if pool and random.random() < _SHARE_OF_RARE_WORDS_SWAPPED:
                other = pool[random.integers(len(pool))]
                source = np.where(source == code, other, source)
                target = np.where(target == code, other, target)
        return source, target

    return vary


def _deleted(source: np.ndarray, target: np.ndarray) -> set[int]:
    """Returns the codes that the target leaves out, with nothing of its own in their place."""
    source_tokens = token_of(source[1:]).tolist()
    target_tokens = token_of(target).tolist()
    matcher = difflib.SequenceMatcher(None, source_tokens, target_tokens, autojunk=False)
    deleted: set[int] = set()
    others: set[int] = set()
    for change, start, end, _, _ in matcher.get_opcodes():
        codes = deleted if change == "delete" else others
        codes.update(source[1:][start:end].tolist())
    return deleted - others


def for_letters(sources: Column, targets: Column) -> Variation:
    """Swaps the inside of a long run of letters that both sides share for random letters."""
    codes = [code for row in sampled_rows(sources) for code in sources[row][1:-1]]
    pool = np.array([code for code in codes if form_of(code) == GLUED], np.int32)

    def vary(row: Row, shape: Shape, random: np.random.Generator) -> Row:
        source, target = (np.array(side) for side in row)
        if random.random() >= _SHARE_WITH_OTHER_LETTERS or not len(pool):
            return row
        letters = token_of(source[:-1]).tolist(), token_of(target[:-1]).tolist()
        run = difflib.SequenceMatcher(None, *letters, autojunk=False).find_longest_match()
        if run.size < _MIN_SHARED_LETTERS:
            return row
        inside = np.arange(_LETTERS_KEPT_AT_START, run.size - _LETTERS_KEPT_AT_END)
        # Only small letters within a word are swapped.
        inside = inside[form_of(source[run.a + inside]) == GLUED]
        inside = inside[source[run.a + inside] == target[run.b + inside]]
        source[run.a + inside] = target[run.b + inside] = random.choice(pool, len(inside))
        return source, target

    return vary


def sampled_rows(sources: Column) -> range:
    return range(0, len(sources), 1 + len(sources) // _ROWS_FOR_THE_POOL)
