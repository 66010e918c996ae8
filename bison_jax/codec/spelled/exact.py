"""This module encodes targets so that they read back exactly.

A target keeps the tokeniser's tokens wherever they give its text back. Marks write the rest.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.codec.spelled.detokenize import detokenize, spell_words
from bison_jax.codec.spelled.speller import Speller
from bison_jax.codec.spelled.spelling import Spelling
from bison_jax.text import marks
from bison_jax.text.tokenizer import LocatedToken, Tokenizer
from bison_jax.text.words import Word


class TextPair(NamedTuple):
    source: str
    target: str
    copies_unknown: bool  # whether the model can copy this source's unknown tokens


class _TokenRun(NamedTuple):
    """These tokens of a target are kept together, or are spelt in bytes together."""

    ids: list[int]
    start: int  # the offsets of their text in the target
    end: int
    usual_gap: str = ""  # what decoding would write before them, without marks
    case_mark: int | None = None  # if their case needs one


def encode(tokenizer: Tokenizer, spelling: Spelling, pairs: Sequence[TextPair]) -> list[list[int]]:
    """Returns each target's tokens, with the marks that `detokenize` needs to give it back."""
    located_targets = tokenizer.located([pair.target for pair in pairs])
    if tokenizer.keeps_spelling:
        return [
            _encode_self_spelling(tokenizer, pair, tokens)
            for pair, tokens in zip(pairs, located_targets, strict=True)
        ]
    distinct_sources = list(dict.fromkeys(pair.source for pair in pairs))
    spellers = {
        source: Speller(spelling, words)
        for source, words in zip(distinct_sources, tokenizer.words(distinct_sources), strict=True)
    }
    return [
        _encode_wordpiece(tokenizer, spellers[pair.source], pair, tokens)
        for pair, tokens in zip(pairs, located_targets, strict=True)
    ]


def _encode_wordpiece(
    tokenizer: Tokenizer, speller: Speller, pair: TextPair, tokens: list[LocatedToken]
) -> list[int]:
    """Encodes a target for WordPiece, whose words get their spaces, case and accents by rule."""
    runs = _word_runs(tokenizer, pair, tokens)
    # A word that is left to bytes is no context for the rules, which may then spell its neighbours
    # otherwise. So this is repeated until all words that remain come out right.
    while True:
        ids = list(itertools.chain.from_iterable(run.ids for run in runs))
        words = spell_words(tokenizer, ids, speller, pair.source, {}, pair.copies_unknown)
        remaining = _runs_that_read_back(pair.target, runs, words)
        if len(remaining) == len(runs):
            return _fill_in_marks(tokenizer, pair.target, remaining)
        runs = remaining


def _word_runs(tokenizer: Tokenizer, pair: TextPair, tokens: list[LocatedToken]) -> list[_TokenRun]:
    """Returns a run for each word, unless it is lost as unknown or overlaps the word before it."""
    ids = [token for token, _, _ in tokens]
    runs = []
    previous_end = 0
    for first_token, end_token in itertools.pairwise([*tokenizer.word_starts(ids), len(ids)]):
        word_ids = ids[first_token:end_token]
        _, start, _ = tokens[first_token]
        _, _, end = tokens[end_token - 1]
        is_lost = tokenizer.unknown in word_ids and not pair.copies_unknown
        if not is_lost and start >= previous_end:
            runs.append(_TokenRun(word_ids, start, end))
            previous_end = end
    return runs


def _runs_that_read_back(target: str, runs: list[_TokenRun], words: list[Word]) -> list[_TokenRun]:
    """Returns the runs whose words are spelt as in the target, if need be with a mark of case."""
    remaining = []
    for run, word in zip(runs, words, strict=True):
        wanted = target[run.start : run.end]
        if word.text == wanted:
            remaining.append(_TokenRun(run.ids, run.start, run.end, word.gap))
            continue
        for case_mark, apply_case in marks.CASES.items():
            if apply_case(word.key) == wanted:
                remaining.append(_TokenRun(run.ids, run.start, run.end, word.gap, case_mark))
                break
    return remaining


def _encode_self_spelling(
    tokenizer: Tokenizer, pair: TextPair, tokens: list[LocatedToken]
) -> list[int]:
    """Encodes a target for a tokeniser that keeps spelling, and loses only what it normalises."""
    barred = set(tokenizer.special)
    if not pair.copies_unknown:
        barred.add(tokenizer.unknown)

    def reads_back(ids: list[int]) -> bool:
        text = detokenize(
            tokenizer, ids, Spelling(), pair.source, copies_unknown=pair.copies_unknown
        )
        return text == pair.target and barred.isdisjoint(ids)

    # 1. The tokens by themselves will usually do.
    plain_ids = [token for token, _, _ in tokens]
    if reads_back(plain_ids):
        return plain_ids

    # 2. Otherwise keep the tokens whose text survives, and put marks between them.
    runs = _surviving_runs(tokenizer, pair.target, tokens)
    allowed_runs = [run for run in runs if barred.isdisjoint(run.ids)]
    marked_ids = _fill_in_marks(tokenizer, pair.target, allowed_runs)
    if reads_back(marked_ids):
        return marked_ids

    # 3. If that fails too, write the whole target in bytes.
    return _fill_in_marks(tokenizer, pair.target, [])


def _surviving_runs(tokenizer: Tokenizer, text: str, tokens: list[LocatedToken]) -> list[_TokenRun]:
    """Returns the runs of tokens that decode to the text that they came from."""
    # Each run is decoded after a word, since decoding may drop the space at the start of a text.
    (anchor_ids,) = tokenizer.encode(["a"])
    anchor_text = tokenizer.raw_text(anchor_ids)

    survivors: list[_TokenRun] = []
    for run in _character_runs(text, tokens):
        decoded = tokenizer.raw_text(anchor_ids + run.ids).removeprefix(anchor_text)
        visible = decoded.lstrip()
        is_original = visible == text[run.start : run.end].lstrip()
        if visible and is_original and visible == visible.rstrip():
            usual_gap = decoded.removesuffix(visible) if survivors else ""
            survivors.append(_TokenRun(run.ids, run.end - len(visible), run.end, usual_gap))
    return survivors


def _character_runs(text: str, tokens: list[LocatedToken]) -> list[_TokenRun]:
    """Groups the tokens that share a character. White space goes with the token after it."""
    runs: list[_TokenRun] = []
    for token, start, end in tokens:
        if runs:
            last = runs[-1]
            shares_character = start < last.end
            if shares_character or not text[last.start : start].strip():
                runs[-1] = _TokenRun([*last.ids, token], last.start, end)
                continue
        runs.append(_TokenRun([token], start, end))
    return runs


def _fill_in_marks(tokenizer: Tokenizer, text: str, runs: list[_TokenRun]) -> list[int]:
    """Returns the runs' tokens, with marks for their case and for all unusual text between them."""
    end_of_text = _TokenRun([], len(text), len(text))
    ids = []
    previous_end = 0
    for run in [*runs, end_of_text]:
        gap = text[previous_end : run.start]
        if gap != run.usual_gap:
            gap_marks = list(gap.encode()) or [marks.GLUE]
            ids += [tokenizer.first_mark + mark for mark in gap_marks]
        if run.case_mark is not None:
            ids.append(tokenizer.first_mark + run.case_mark)
        ids += run.ids
        previous_end = run.end
    return ids
