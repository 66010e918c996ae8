"""This task makes Sudoku puzzles from a seed. The order of writing matters greatly in them.

A grid has a line for each row, and a dot for each blank. Every puzzle can be solved by filling, one
after another, cells that have a single candidate left. So it has exactly one solution.

Many grids are worked on at once, as an array [grids, cells]. A cell holds the bit 1 << (digit - 1),
or 0 if it is blank. A set of candidates is a sum of such bits.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bison_jax.config import DataConfig
from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.tasks import pairs
from bison_jax.tasks.splits import Splits, hash_of, paths


class _Kind(NamedTuple):
    box_height: int
    usual_clues: int
    training_puzzles: int


_KINDS = {
    4: _Kind(box_height=2, usual_clues=6, training_puzzles=2_000),
    6: _Kind(box_height=2, usual_clues=13, training_puzzles=12_000),
    9: _Kind(box_height=3, usual_clues=36, training_puzzles=60_000),
}
_USUAL_SIZE = 6
_HELD_OUT_PUZZLES = 300  # for dev, and as many for test
_GRIDS_AT_ONCE = 4096
_MIN_USABLE_SHARE = 0.02  # of the grids. Otherwise there are too few clues to find enough puzzles.


def _splits(data: DataConfig) -> Splits:
    """Makes the puzzles. A hash of the solution says in which split a puzzle stands."""
    if any(paths(data).values()):
        raise UserError("The task sudoku makes its own puzzles. For your files use --config pairs.")
    size = data.size or _USUAL_SIZE
    if size not in _KINDS:
        raise UserError(f"data.size must be one of {', '.join(map(str, _KINDS))}, not {size}.")
    kind = _KINDS[size]
    clue_count = data.clues or kind.usual_clues
    if clue_count >= size**2:
        raise UserError(f"A grid of size {size} has {size**2} cells. Give fewer data.clues.")

    wanted = {"train": kind.training_puzzles, "dev": _HELD_OUT_PUZZLES, "test": _HELD_OUT_PUZZLES}
    splits: Splits = {split: [] for split in wanted}
    random = np.random.default_rng(data.seed)
    while any(len(splits[split]) < count for split, count in wanted.items()):
        solutions = _full_grids(size, random)
        puzzles, is_usable = _puzzles_of(solutions, clue_count, random)
        if is_usable.mean() < _MIN_USABLE_SHARE:
            raise UserError(
                f"Hardly any puzzle of size {size} with {clue_count} clues can be solved by single "
                f"candidates. Give more data.clues, such as {kind.usual_clues}."
            )
        texts = zip(_as_texts(puzzles[is_usable]), _as_texts(solutions[is_usable]), strict=True)
        for puzzle, solution in texts:
            splits[_split_of(solution)].append(Example(puzzle, solution))
    return {split: splits[split][:count] for split, count in wanted.items()}


def _split_of(solution: str) -> str:
    twentieth = int(20 * hash_of(solution))
    return {0: "dev", 1: "test"}.get(twentieth, "train")


def _full_grids(size: int, random: np.random.Generator) -> np.ndarray:
    """Fills the cell with the fewest candidates at random, and drops the grids that get stuck."""
    grids = np.zeros((_GRIDS_AT_ONCE, size**2), np.uint16)
    rows = np.arange(len(grids))
    digits = (1 << np.arange(size)).astype(np.uint16)
    for _ in range(size**2):
        candidates = _candidates(grids)
        cells = np.where(grids == 0, np.bitwise_count(candidates), size + 1).argmin(axis=1)
        allowed = candidates[rows, cells, None] & digits  # [grids, size]
        lots = np.where(allowed, random.random(allowed.shape), -1)
        grids[rows, cells] = allowed[rows, lots.argmax(axis=1)]
    return grids[grids.all(axis=1)]


def _puzzles_of(
    solutions: np.ndarray, clue_count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a puzzle for each solution, and whether that many clues were enough for it."""
    rows = np.arange(len(solutions))
    lots = random.random(solutions.shape, np.float32)
    is_clue = np.zeros(solutions.shape, bool)
    known = np.zeros_like(solutions)
    while not known.all():
        # A solver fills what it can. Where it can fill nothing, it is given a blank cell as a clue.
        is_new = (known == 0) & (np.bitwise_count(_candidates(known)) == 1)
        is_stuck = ~is_new.any(axis=1) & ~known.all(axis=1)
        cells = np.where(known == 0, lots, -1).argmax(axis=1)
        is_clue[rows[is_stuck], cells[is_stuck]] = True
        known = np.where(is_new | is_clue, solutions, known)

    # Random cells make the clues up to their number.
    ranks = np.where(is_clue, -1, random.random(solutions.shape)).argsort(axis=1).argsort(axis=1)
    return np.where(ranks < clue_count, solutions, 0), is_clue.sum(axis=1) <= clue_count


def _candidates(grids: np.ndarray) -> np.ndarray:
    """Returns for each cell the digits that its row, its column and its box all lack."""
    size = math.isqrt(grids.shape[1])
    height = _KINDS[size].box_height
    width = size // height
    # The axes are the band, the row within it, the stack, the column within that, and the grid.
    cells = np.ascontiguousarray(grids.T).reshape(width, height, height, width, -1)
    taken = np.zeros_like(cells)
    for axes in ((2, 3), (0, 1), (1, 3)):  # a row, a column and a box
        taken |= np.bitwise_or.reduce(cells, axis=axes, keepdims=True)
    return (2**size - 1 - taken).reshape(size**2, -1).T


def _as_texts(grids: np.ndarray) -> list[str]:
    size = math.isqrt(grids.shape[1])
    digits = np.bitwise_count(grids - 1) + 1
    characters = np.where(grids == 0, ord("."), ord("0") + digits).reshape(-1, size, size)
    lines = np.pad(characters, ((0, 0), (0, 0), (0, 1)), constant_values=ord("\n"))
    return [grid.tobytes().decode().rstrip() for grid in lines.astype(np.uint8)]


TASK = replace(pairs.TASK, title="Sudoku", splits=_splits)
