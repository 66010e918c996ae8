"""More training rows for ShARC, made from those that there are. Not in the paper."""

import random
from collections.abc import Sequence

from bison_jax.tasks.made_rows.composing import Composer
from bison_jax.tasks.made_rows.renaming import rare_words_by_ending, renamed
from bison_jax.tasks.made_rows.variants import Varier, retold
from bison_jax.tasks.sharc_dialogue import Dialogue

_COMPOSED, _RETOLD = 0.5, 0.12  # shares of the made rows; the rest are variants


def made_from(rows: Sequence[Dialogue], count: int, seed: int) -> list[Dialogue]:
    """`count` for each row."""
    draw = random.Random(seed)
    composer, varier, retellings = Composer(rows, draw), Varier(rows, draw), retold(rows)
    alike = rare_words_by_ending({row.rule for row in rows})

    def made(row: Dialogue) -> Dialogue:
        kind = draw.random()
        if kind < _COMPOSED and composer.has_parts:
            row = composer.row()
        elif kind > 1 - _RETOLD and retellings:
            row = draw.choice(draw.choice(retellings))
        return renamed(varier.variant(row), alike, draw)

    return [made(row) for _ in range(count) for row in rows]
