"""A model with model.decisions first chooses one of some fixed answers, or chooses to write.

The answers are numbered from 1, and choice 0 is to write. A target or output that is a fixed answer
starts with a reserved token, which is minus its number: with "Yes,No", "No" starts with -2.
"""

import csv
from collections.abc import Sequence

from bison_jax.errors import UserError

WRITE = 0


def parse(setting: str | None) -> tuple[str, ...]:
    """Reads the setting as a row of CSV, so an answer with a comma goes in double quotes."""
    if setting is None:
        return ()
    answers: list[str] = []
    for row in csv.reader(setting.splitlines(), skipinitialspace=True):
        answers.extend(cell.strip() for cell in row)
    distinct = {_normalize(answer) for answer in answers}
    if not answers or "" in answers or len(distinct) < len(answers):
        raise UserError(
            f"model.decisions is {setting!r}. Give different answers, none of them empty, as in "
            "Yes,No,Irrelevant."
        )
    return tuple(answers)


def choices(answers: Sequence[str], targets: Sequence[str]) -> list[int]:
    """Returns the number of the answer that each target is, or `WRITE` if it is none."""
    numbers = {_normalize(answer): number for number, answer in enumerate(answers, 1)}
    return [numbers.get(_normalize(target), WRITE) for target in targets]


def choice_of(token_ids: Sequence[int]) -> int:
    """Returns the number of the answer that these tokens are, or `WRITE` if they are none."""
    if token_ids and token_ids[0] < 0:
        return -token_ids[0]
    return WRITE


def _normalize(text: str) -> str:
    """Drops letter case and spacing, which do not make a text another answer."""
    return " ".join(text.casefold().split())
