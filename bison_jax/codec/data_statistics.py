"""A model keeps some facts about its training rows. None of them is a limit on length."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bison_jax.data.examples import Example, references, sample_of
from bison_jax.text import pieces, privacy, splitting
from bison_jax.text.caution import Caution
from bison_jax.text.splitting import Splitting

_SPECIAL_TOKENS_IN_SOURCE = 2  # [CLS] and [SEP]
_SPECIAL_TOKENS_IN_TARGET = 1  # [SEP]
_USUAL_LENGTH_PERCENTILE = 99.9
_ROWS_TO_COMPARE = 1000  # with their targets, letter by letter
_ROWS_TO_SEARCH = 10_000  # for markers and the like, which few of them may have

# Fewer rows than this, or this share of them, may be faults in the file. They set no rule.
_SEVERAL_ROWS = 3
_STRAY_SHARE = 0.02

# A source is long if it is longer than the training source at this percentile. It is split if it
# is this many times as long.
_LONG_SOURCE_PERCENTILE = 99
_SPLIT_FACTOR = 1.5
# If more than this share of the sources have several sentences, a piece may have several too.
_PARAGRAPH_SHARE = 0.25
# Of the rows with numbers, a task that only corrects loses all numbers in fewer than this share.
_REWRITTEN_NUMBERS_SHARE = 0.25
_NUMBER = re.compile(r"\d+(?:[^\w\s]\d+)*")


@dataclass(frozen=True)
class DataStatistics:
    """These facts are saved in a model's files, under the names of the fields."""

    # The tokens that nearly all rows fit in, which generation is quickest for. 0 is not known.
    source_length: int = 0
    target_length: int = 0
    guessed_percent: int = 100  # of the targets' tokens, by the guide for drafts
    has_folds: bool = False  # If it is true, no row was held out from this model.
    # `Splitting` in text/splitting.py has these fields too, and explains them.
    split_above: int = 0
    piece_length: int = 0
    by_line: bool = False
    by_sentence: bool = False
    passes_spaces: bool = False
    passes_markers: bool = False
    passes_numbers: bool = False
    passes_symbols: bool = False
    # `Caution` in text/caution.py has these.
    doubt_above: int = 0
    alphabet: str = ""
    keeps_lines: bool = False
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
        blank_count = sum(not row.source.strip() for row in rows)
        statistics = cls(
            source_length=_usual_length(source_lengths) + _SPECIAL_TOKENS_IN_SOURCE,
            target_length=_usual_length(target_lengths) + _SPECIAL_TOKENS_IN_TARGET,
            reads_blanks=blank_count >= _SEVERAL_ROWS,
        )
        sample = sample_of(rows, _ROWS_TO_COMPARE)
        sources = [row.source for row in sample]
        if not (may_split and pieces.follow_piece_by_piece(sources, references(sample))):
            return statistics
        characters = [len(row.source) for row in rows]
        median_length, long_length = np.percentile(characters, (50, _LONG_SOURCE_PERCENTILE))
        sample = sample_of(rows, _ROWS_TO_SEARCH)
        return replace(
            statistics,
            **_splitting(sample, median_length, long_length)._asdict(),
            **_caution(sample, long_length)._asdict(),
        )


def _usual_length(lengths: np.ndarray) -> int:
    return int(np.percentile(lengths, _USUAL_LENGTH_PERCENTILE, method="higher"))


def _splitting(sample: Sequence[Example], median_length: float, long_length: float) -> Splitting:
    paragraph_share = np.mean([pieces.has_breaks(row.source) for row in sample])
    by_line = not _is_usual(sample, _has_several_lines)
    reads_numbers = _must_be_read(sample, _lines_of_numbers) or _rewrites_numbers(sample)
    return Splitting(
        split_above=int(_SPLIT_FACTOR * long_length),
        piece_length=int(median_length) if paragraph_share > _PARAGRAPH_SHARE else 0,
        by_line=by_line,
        by_sentence=by_line and not _is_usual(sample, _has_several_sentences),
        passes_spaces=not _is_usual(sample, _has_spaces_around),
        passes_markers=not _must_be_read(sample, _markers),
        passes_numbers=not reads_numbers,
        passes_symbols=not _must_be_read(sample, _lines_of_symbols),
    )


def _caution(sample: Sequence[Example], long_length: float) -> Caution:
    numbers = privacy.source_numbers(row.source for row in sample)
    # A text counts as following a space.
    alphabet = privacy.safe_to_save(lambda index: f" {sample[index].source}", numbers)
    changes_lines = [row.source.count("\n") != (row.target or "").count("\n") for row in sample]
    return Caution(
        doubt_above=int(long_length),
        alphabet="".join(sorted(alphabet)),
        keeps_lines=not any(changes_lines),
    )


def _is_usual(rows: Sequence[Example], has_it: Callable[[str], object]) -> bool:
    """Returns whether more sources have something than stray rows would account for."""
    return sum(bool(has_it(row.source)) for row in rows) > _STRAY_SHARE * len(rows)


def _must_be_read(rows: Sequence[Example], find: Callable[[str], list[str]]) -> bool:
    """Returns whether what `find` finds is usual in the sources, or changed by several targets."""
    having = [row for row in rows if find(row.source)]
    changed_count = sum(find(row.source) != find(row.target or "") for row in having)
    return changed_count >= _SEVERAL_ROWS or _is_usual(rows, find)


def _rewrites_numbers(rows: Sequence[Example]) -> bool:
    """Returns whether targets often keep none of their source's numbers, as in spoken forms."""
    keeps_none = []
    for row in rows:
        numbers = set(_NUMBER.findall(row.source))
        if numbers:
            keeps_none.append(numbers.isdisjoint(_NUMBER.findall(row.target or "")))
    count = sum(keeps_none)
    return count >= _SEVERAL_ROWS and count > _REWRITTEN_NUMBERS_SHARE * len(keeps_none)


def _lines(text: str) -> list[str]:
    return splitting.LINE_ENDS.split(text.strip())[::2]


def _has_several_lines(text: str) -> bool:
    return len(_lines(text)) > 1


def _has_several_sentences(text: str) -> bool:
    return any(splitting.sentence_gaps(text))


def _has_spaces_around(text: str) -> bool:
    return text != text.strip()


def _markers(text: str) -> list[str]:
    matches = map(splitting.MARKERS.match, _lines(text))
    return [match[0] for match in matches if match]


def _lines_of_numbers(text: str) -> list[str]:
    return list(filter(splitting.is_number, _lines(text)))


def _lines_of_symbols(text: str) -> list[str]:
    return list(filter(splitting.is_symbols, _lines(text)))
