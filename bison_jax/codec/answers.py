"""The fixed answers of model.decisions.

They are numbered from 1, and choice 0 is to write. A target or output that is a fixed answer starts
with a reserved token, which is minus its number.
"""

import csv
from collections.abc import Sequence

from bison_jax.errors import UserError

WRITE = 0


def parse(setting: str | None) -> tuple[str, ...]:
    """The setting is a row of CSV, so an answer with a comma goes in double quotes."""
    if setting is None:
        return ()
    rows = csv.reader(setting.splitlines(), skipinitialspace=True)
    answers = tuple(cell.strip() for row in rows for cell in row)
    if not answers or "" in answers or len(set(map(_key, answers))) < len(answers):
        raise UserError(
            f"model.decisions is {setting!r}. Give different answers, none of them empty, as in "
            "Yes,No,Irrelevant."
        )
    return answers


def choices(answers: Sequence[str], targets: Sequence[str]) -> list[int]:
    """Letter case and spacing do not make a target another answer."""
    numbers = {_key(answer): number for number, answer in enumerate(answers, 1)}
    return [numbers.get(_key(target), WRITE) for target in targets]


def choice_of(token_ids: Sequence[int]) -> int:
    return -token_ids[0] if token_ids and token_ids[0] < 0 else WRITE


def _key(text: str) -> str:
    return " ".join(text.casefold().split())
