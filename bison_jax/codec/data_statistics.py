"""A model keeps some facts about its training rows. None of them is a limit on length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bison_jax.data.examples import Example, references, sample_of
from bison_jax.text import pieces

_SPECIAL_TOKENS_IN_SOURCE = 2  # [CLS] and [SEP]
_SPECIAL_TOKENS_IN_TARGET = 1  # [SEP]
_USUAL_LENGTH_PERCENTILE = 99.9
_SAMPLED_ROWS = 1000

# A source is split if it is this many times as long as the training source at this percentile.
_SPLIT_FACTOR = 1.5
_LONG_SOURCE_PERCENTILE = 99
# If more than this share of the sources have several sentences, a piece may have several too.
_PARAGRAPH_SHARE = 0.25


@dataclass(frozen=True)
class DataStatistics:
    """These facts are saved in a model's files, under the names of the fields."""

    # The tokens that nearly all rows fit in, which generation is quickest for. 0 is not known.
    source_length: int = 0
    target_length: int = 0
    # A source of more characters than `split_above` is split, into pieces of up to `piece_length`.
    split_above: int = 0  # 0 is never
    piece_length: int = 0
    reads_blanks: bool = True  # If it is false, a blank source gets a blank output.
    # If the targets are JSON, these are their keys. If the tuple is empty, any key will do.
    json_keys: tuple[str, ...] | None = None

    @classmethod
    def measure(
        cls, rows: Sequence[Example], lengths: Iterable[np.ndarray], may_split: bool
    ) -> Self:
        """Measures the training rows.

        `lengths` has two arrays: the tokens of each source and of each target, without special
        tokens.
        """
        source_lengths, target_lengths = lengths
        split_above = 0
        piece_length = 0
        if may_split:
            split_above, piece_length = _splitting_lengths(rows)
        return cls(
            source_length=_usual_length(source_lengths) + _SPECIAL_TOKENS_IN_SOURCE,
            target_length=_usual_length(target_lengths) + _SPECIAL_TOKENS_IN_TARGET,
            split_above=split_above,
            piece_length=piece_length,
            reads_blanks=any(not row.source.strip() for row in rows),
        )


def _usual_length(lengths: np.ndarray) -> int:
    return int(np.percentile(lengths, _USUAL_LENGTH_PERCENTILE, method="higher"))


def _splitting_lengths(rows: Sequence[Example]) -> tuple[int, int]:
    """Returns `split_above` and `piece_length`, which are 0 if sources must stay whole."""
    sample = sample_of(rows, _SAMPLED_ROWS)
    sources = [row.source for row in sample]
    if not pieces.follow_piece_by_piece(sources, references(sample)):
        return 0, 0
    characters = [len(row.source) for row in rows]
    median_length, long_length = np.percentile(characters, (50, _LONG_SOURCE_PERCENTILE))
    paragraph_share = np.mean([pieces.has_breaks(source) for source in sources])
    piece_length = int(median_length) if paragraph_share > _PARAGRAPH_SHARE else 0
    return int(_SPLIT_FACTOR * long_length), piece_length
