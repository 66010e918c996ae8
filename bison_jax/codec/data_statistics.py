"""What a model's training rows were like. None of it is a limit on length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bison_jax.data.examples import Example, references, sample_of
from bison_jax.text import pieces

_USUAL = 99.9  # as a percentile
_MUCH_LONGER = 1.5
_SAMPLE = 1000
_PARAGRAPHS = 0.25  # the share of sources with several sentences, from which pieces have them too


@dataclass(frozen=True)
class DataStatistics:
    # The tokens that nearly all rows fit in, which generation is quickest for. 0 is not known.
    source_length: int = 0
    target_length: int = 0
    # A source of more characters than the first is split, into pieces of up to the second.
    split_above: int = 0  # 0 is never
    piece_length: int = 0
    reads_blanks: bool = True  # false gives a blank source a blank output
    # Where the targets are JSON, their keys. If it is empty, any will do.
    json_keys: tuple[str, ...] | None = None

    @classmethod
    def of(cls, rows: Sequence[Example], lengths: Iterable[np.ndarray], may_split: bool) -> Self:
        """`lengths` are those of the sources and of the targets, without special tokens."""
        source, target = (int(np.percentile(x, _USUAL, method="higher")) for x in lengths)
        reads_blanks = any(not row.source.strip() for row in rows)
        sample = sample_of(rows, _SAMPLE)
        sources = [row.source for row in sample]
        if not (may_split and pieces.follow_piece_by_piece(sources, references(sample))):
            return cls(source + 2, target + 1, reads_blanks=reads_blanks)
        median, long = np.percentile([len(row.source) for row in rows], (50, 99))
        has_paragraphs = np.mean(list(map(pieces.has_breaks, sources))) > _PARAGRAPHS
        piece_length = int(median) if has_paragraphs else 0
        return cls(source + 2, target + 1, int(_MUCH_LONGER * long), piece_length, reads_blanks)
