"""Swaps the copied values of records between rows, so that a model finds a value by its context.

A value gives way only to one of the same field, from a row that agrees in all that is not copied.
So a label that follows from a value stays true.
"""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from bison_jax.data.varied_rows import Column, Row, Shape, Variation, sampled_rows
from bison_jax.text.codes import GLUED, code_of, form_of, token_of

_SHARE_OF_VALUES_SWAPPED = 0.5


class _Value(NamedTuple):
    """This says where a row has a value that is one run of its source."""

    field: int  # its token
    in_source: slice
    in_target: slice


def for_records(sources: Column, targets: Column, first_field: int) -> Variation:
    """Returns the variation. The tokens from `first_field` on are those of the fields."""
    pools: dict[tuple[int, ...], list[Row]] = collections.defaultdict(list)
    for index in sampled_rows(sources):
        source = np.array(sources[index])
        target = np.array(targets[index])
        values, uncopied = _take_apart((source, target), first_field)
        for value in values:
            pools[value.field, *uncopied].append((source[value.in_source], target[value.in_target]))

    def vary(row: Row, shape: Shape, random: np.random.Generator) -> Row:
        values, uncopied = _take_apart(row, first_field)
        swaps: list[tuple[_Value, Row]] = []
        varied = row
        for value in values:
            pool = pools.get((value.field, *uncopied))
            if pool and random.random() < _SHARE_OF_VALUES_SWAPPED:
                swap = value, pool[random.integers(len(pool))]
                source, target = _swapped(row, [*swaps, swap])
                if len(source) <= shape[0] and len(target) <= shape[1]:
                    swaps.append(swap)
                    varied = source, target
        return varied

    return vary


def _take_apart(row: Row, first_field: int) -> tuple[list[_Value], list[int]]:
    """Returns the values that can be swapped, and the tokens of all other fields."""
    source, target = (token_of(side).tolist() for side in row)
    starts = [place for place, token in enumerate(target) if token >= first_field]
    fields = [target[start:end] for start, end in itertools.pairwise([*starts, len(target) - 1])]
    runs = [_runs_of(field[1:], source) for field in fields]
    uses = collections.Counter(place for of_field in runs for run in of_field for place in run)

    values = []
    uncopied = []
    for start, field, of_field in zip(starts, fields, runs, strict=True):
        if not of_field:
            uncopied += field
        elif len(of_field) == 1 and all(uses[place] == 1 for place in of_field[0]):
            in_source = slice(of_field[0].start, of_field[0].stop)
            values.append(_Value(field[0], in_source, slice(start + 1, start + len(field))))
    return values, uncopied


def _runs_of(tokens: list[int], source: list[int]) -> list[range]:
    """Returns each run of positions at which the source has these tokens."""
    if not tokens:
        return []
    starts = [start for start, token in enumerate(source) if token == tokens[0]]
    runs = [range(start, start + len(tokens)) for start in starts]
    return [run for run in runs if source[run.start : run.stop] == tokens]


def _swapped(row: Row, swaps: list[tuple[_Value, Row]]) -> Row:
    source, target = row
    # Later values go first, so that the earlier ones keep their places.
    for value, (codes, _) in sorted(swaps, key=lambda swap: -swap[0].in_source.start):
        source = _replaced(source, value.in_source, codes)
    for value, (_, codes) in sorted(swaps, key=lambda swap: -swap[0].in_target.start):
        target = _replaced(target, value.in_target, codes)
    return source, target


def _replaced(text: np.ndarray, part: slice, codes: np.ndarray) -> np.ndarray:
    """Returns the text with the codes in place of the part. They keep its space in front."""
    spacing = GLUED if form_of(text[part.start]) >= GLUED else 0
    first = code_of(token_of(codes[0]), form_of(codes[0]) % GLUED + spacing)
    return np.concatenate([text[: part.start], [first], codes[1:], text[part.stop :]])
