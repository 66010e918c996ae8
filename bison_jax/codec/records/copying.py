"""Finds a record's values in its source, and learns from that how each field is copied."""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bison_jax.codec.records.token_classes import (
    EXPONENT,
    IN_NUMBER,
    POINT,
    cuts_of,
    number_state_of,
)
from bison_jax.text.codes import GLUED, form_of, token_of

_MIN_COPIED_SHARE_FOR_TAGS = 0.5  # of a field's tokens
_MIN_SHARE_OF_RUNS = 0.97  # of a field's values

# How much a value is expected to be one unbroken run of the source.
FREE = 0
MOSTLY_RUNS = 1
ALWAYS_RUNS = 2


class Copying(NamedTuple):
    """This is what training showed of how one field's texts stand in their sources."""

    is_tagged: bool = False  # Most of its tokens are copied.
    runs: int = FREE
    start_cuts: int = 0  # the kinds of cut at which its values have started
    end_cuts: int = 0
    has_fractions: bool = False
    # The states, as bits, in which a number has left the source's: "1" of "1,250", on to "1250".
    number_breaks: int = 0


class Location(NamedTuple):
    """A location says where the source has a value."""

    start: int | None  # of its run, or else of the first of its tokens that is there
    is_run: bool
    copied_count: int  # of its tokens
    start_cut: int = 0
    end_cut: int = 0
    number_break: int = 0


def locate(source: list[int], values: Sequence[list[int]], classes: np.ndarray) -> list[Location]:
    """Finds each value's codes in the source's. No two runs overlap, and the longer one wins."""
    codes = np.array([*source, 0], np.int64)  # A value may end past the last token.
    tokens = token_of(codes).tolist()[:-1]
    cuts = cuts_of(classes[token_of(codes)], form_of(codes) >= GLUED).tolist()
    positions = collections.defaultdict(list)
    for position, token in enumerate(tokens):
        positions[token].append(position)
    taken: set[int] = set()

    def number_break(value: list[int]) -> int:
        """Returns the bit of the state in which a value leaves a number that it began to copy."""
        starts = [start for start in positions[value[0]] if not cuts[start] & IN_NUMBER]
        matches = [(_common_length(tokens[start:], value), start) for start in starts]
        length, start = max(matches, default=(0, 0))
        if not cuts[start + length] & IN_NUMBER:
            return 0
        return 1 << number_state_of(classes[value[:length]])

    def locate_value(value: list[int]) -> Location:
        size = len(value)
        copied = [token for token in value if positions[token]]
        if not copied:
            return Location(None, False, 0)
        runs = [
            (cuts[start] | cuts[start + size], start)
            for start in positions[value[0]]
            if tokens[start : start + size] == value
            and taken.isdisjoint(range(start, start + size))
        ]
        if runs:
            _, start = min(runs)
            taken.update(range(start, start + size))
            return Location(start, True, size, cuts[start], cuts[start + size])
        start_cut = min((cuts[position] for position in positions[value[0]]), default=0)
        # A last token by itself may stand in the source by chance, so it takes two.
        ends = [
            last + 1 for last in positions[value[-1]] if tokens[last - 1 : last + 1] == value[-2:]
        ]
        end_cut = min((cuts[end] for end in ends), default=0)
        start = min(positions[copied[0]], key=taken.__contains__)
        return Location(start, False, len(copied), start_cut, end_cut, number_break(value))

    longest_first = sorted(range(len(values)), key=lambda index: -len(values[index]))
    located = {index: locate_value([*map(token_of, values[index])]) for index in longest_first}
    return [located[index] for index in range(len(values))]


def _common_length(tokens: list[int], others: list[int]) -> int:
    """Returns how many tokens at their starts are equal."""
    pairs = zip(tokens, others, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def learn_copying(found: Sequence[tuple[list[int], Location]], classes: np.ndarray) -> Copying:
    """Sums up the values of one field, each with its location."""
    tokens = [token_of(code) for codes, _ in found for code in codes]
    has_fractions = bool(np.isin(classes[tokens], (POINT, EXPONENT)).any())
    copied_count = sum(location.copied_count for _, location in found)
    if not tokens or copied_count < _MIN_COPIED_SHARE_FOR_TAGS * len(tokens):
        return Copying(has_fractions=has_fractions)

    run_count = sum(location.is_run for _, location in found)
    runs = FREE
    if run_count == len(found):
        runs = ALWAYS_RUNS
    elif run_count >= _MIN_SHARE_OF_RUNS * len(found):
        runs = MOSTLY_RUNS
    start_cuts = 0
    end_cuts = 0
    number_breaks = 0
    for _, location in found:
        start_cuts |= location.start_cut
        end_cuts |= location.end_cut
        number_breaks |= location.number_break
    return Copying(True, runs, start_cuts, end_cuts, has_fractions, number_breaks)
