"""This package makes more training rows for ShARC from the real ones. The paper does not.

A made row starts as a composed rule (composing.py), a retold dialogue or a real row. It is then
varied in ways that keep its decision (variants.py), and some of its words change (renaming.py).
"""

import random
from collections.abc import Sequence

from bison_jax.tasks.sharc.dialogue import Dialogue
from bison_jax.tasks.sharc.made_rows.composing import RuleComposer
from bison_jax.tasks.sharc.made_rows.renaming import rare_word_substitutes, rename_words
from bison_jax.tasks.sharc.made_rows.variants import RowVarier, retell_scenarios

# These are shares of the made rows. The rest start as real rows.
_COMPOSED_SHARE = 0.5
_RETOLD_SHARE = 0.12


def make_rows(rows: Sequence[Dialogue], count: int, seed: int) -> list[Dialogue]:
    """Returns `count` made rows for each real row."""
    rng = random.Random(seed)
    composer = RuleComposer(rows, rng)
    varier = RowVarier(rows, rng)
    retellings_by_scenario = retell_scenarios(rows)
    substitutes = rare_word_substitutes({row.rule for row in rows})

    def starting_row(real_row: Dialogue) -> Dialogue:
        draw = rng.random()
        if draw < _COMPOSED_SHARE and composer.has_parts:
            return composer.compose()
        if draw > 1 - _RETOLD_SHARE and retellings_by_scenario:
            retellings = rng.choice(retellings_by_scenario)
            return rng.choice(retellings)
        return real_row

    made_rows = []
    for _ in range(count):
        for real_row in rows:
            varied = varier.vary(starting_row(real_row))
            made_rows.append(rename_words(varied, substitutes, rng))
    return made_rows
