"""Targets as tokens that read back exactly: the tokeniser's own, and marks where those go wrong."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bison_jax.text import marks
from bison_jax.text.spelling import Speller, Spelling
from bison_jax.text.tokenizer import Tokenizer

_ANY_WORD = "a"


class Pair(NamedTuple):
    source: str
    target: str
    copies: bool  # whether the model can copy this source's unknown tokens


class _Unit(NamedTuple):
    """Tokens that are kept together, or spelled in bytes together."""

    ids: list[int]
    start: int  # in the target
    end: int
    usual_gap: str = ""  # what would be written before it
    case: tuple[int, ...] = ()  # the mark for that, if one is needed


def encode(tokenizer: Tokenizer, learnt: Spelling, pairs: Sequence[Pair]) -> list[list[int]]:
    located = tokenizer.located([pair.target for pair in pairs])
    if tokenizer.keeps_spelling:
        return [_of_pieces(tokenizer, *each) for each in zip(pairs, located, strict=True)]
    sources = list({pair.source: None for pair in pairs})
    spellers = {
        source: Speller(learnt, words)
        for source, words in zip(sources, tokenizer.words(sources), strict=True)
    }
    return [
        _of_words(tokenizer, spellers[pair.source], pair, tokens)
        for pair, tokens in zip(pairs, located, strict=True)
    ]


def _of_words(
    tokenizer: Tokenizer, speller: Speller, pair: Pair, tokens: list[tuple[int, int, int]]
) -> list[int]:
    """For WordPiece, whose words get their spaces, case and accents by rule."""
    ids, units = [token for token, _, _ in tokens], list[_Unit]()
    for first, end in itertools.pairwise([*tokenizer.word_starts(ids), len(ids)]):
        unit = _Unit(ids[first:end], tokens[first][1], tokens[end - 1][2])
        is_lost = tokenizer.unknown in unit.ids and not pair.copies
        if not is_lost and unit.start >= (units[-1].end if units else 0):
            units.append(unit)
    # A word that is spelled in bytes is no context for the rules, so they may then guess otherwise.
    while True:
        ids, kept = [token for unit in units for token in unit.ids], []
        words = tokenizer.spelled(ids, speller, pair.source, {}, pair.copies)
        for unit, word in zip(units, words, strict=True):
            text, gap = pair.target[unit.start : unit.end], word.gap
            if word.text == text:
                kept.append(_Unit(unit.ids, unit.start, unit.end, gap))
            elif cases := [mark for mark, case in marks.CASES.items() if case(word.key) == text]:
                kept.append(_Unit(unit.ids, unit.start, unit.end, gap, (cases[0],)))
        if len(kept) == len(units):
            return _marked(tokenizer, pair.target, kept)
        units = kept


def _of_pieces(tokenizer: Tokenizer, pair: Pair, tokens: list[tuple[int, int, int]]) -> list[int]:
    """For the tokenisers that hold the spelling, and lose only what they normalise."""
    barred = {*tokenizer.special, *([] if pair.copies else [tokenizer.unknown])}

    def attempts() -> Iterator[list[int]]:
        yield [token for token, _, _ in tokens]
        units = _surviving(tokenizer, pair.target, tokens)
        yield _marked(tokenizer, pair.target, [x for x in units if barred.isdisjoint(x.ids)])

    for ids in attempts():
        text = tokenizer.decode(ids, Spelling(), pair.source, copies=pair.copies)
        if text == pair.target and barred.isdisjoint(ids):
            return ids
    return _marked(tokenizer, pair.target, [])


def _surviving(
    tokenizer: Tokenizer, text: str, tokens: list[tuple[int, int, int]]
) -> Iterator[_Unit]:
    """Tokens go together where they share a character. Spaces go with what follows them."""
    groups: list[_Unit] = []
    for token, start, end in tokens:
        if groups and (start < groups[-1].end or not text[groups[-1].start : start].strip()):
            groups[-1] = _Unit([*groups[-1].ids, token], groups[-1].start, end)
        else:
            groups.append(_Unit([token], start, end))
    (anchor,), is_first = tokenizer.encode([_ANY_WORD]), True
    for ids, start, end, _, _ in groups:
        written = tokenizer.raw_text(anchor + ids).removeprefix(tokenizer.raw_text(anchor))
        core = written.lstrip()
        if core and text[start:end].lstrip() == core == core.rstrip():
            yield _Unit(ids, end - len(core), end, "" if is_first else written[: -len(core)])
            is_first = False


def _marked(tokenizer: Tokenizer, text: str, units: list[_Unit]) -> list[int]:
    ids, reached = [], 0
    for unit in [*units, _Unit([], len(text), len(text))]:
        gap = text[reached : unit.start]
        needed = [] if gap == unit.usual_gap else list(gap.encode()) or [marks.GLUE]
        ids += [tokenizer.first_mark + mark for mark in (*needed, *unit.case)] + unit.ids
        reached = unit.end
    return ids
