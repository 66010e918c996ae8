"""This module turns a tokeniser's tokens, and any marks among them, into readable text."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence

from bison_jax.codec.spelled import unknown
from bison_jax.codec.spelled.speller import Speller
from bison_jax.codec.spelled.spelling import Spelling
from bison_jax.text import marks
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.text.words import Word, word_keys


def detokenize(
    tokenizer: Tokenizer,
    token_ids: Sequence[int],
    spelling: Spelling,
    source: str = "",
    typed: Mapping[int, Word] = {},
    copies_unknown: bool = False,
) -> str:
    """Returns the readable text of an output.

    Args:
        tokenizer: The model's tokeniser.
        token_ids: The output's tokens, which may have marks among them.
        spelling: The rules of spelling, which only WordPiece needs.
        source: The text from which spellings are copied.
        typed: A template's words, by their first slot.
        copies_unknown: Whether an unknown token was copied from the source.
    """
    plain_ids, marks_by_token = _split_off_marks(token_ids, tokenizer.first_mark)
    if tokenizer.keeps_spelling:
        text = _decode_between_marks(tokenizer, plain_ids, marks_by_token)
        if copies_unknown:
            for word in _copied_unknowns(tokenizer, plain_ids, source).values():
                text = text.replace(word.key, word.text, 1)
        return text

    # A mark that stands inside a word counts as standing before the next one.
    word_starts = tokenizer.word_starts(plain_ids)
    marks_by_word: dict[int, list[int]] = {}
    for token_index, run in marks_by_token.items():
        word_index = bisect.bisect_left(word_starts, token_index)
        marks_by_word.setdefault(word_index, []).extend(run)

    (source_words,) = tokenizer.words([source])
    speller = Speller(spelling, source_words)
    words = spell_words(tokenizer, plain_ids, speller, source, typed, copies_unknown)
    return _join_words(words, marks_by_word)


def spell_words(
    tokenizer: Tokenizer,
    token_ids: list[int],
    speller: Speller,
    source: str,
    typed: Mapping[int, Word],
    copies_unknown: bool,
) -> list[Word]:
    """Returns the words that WordPiece's tokens make. There must be no marks among them."""
    fixed_by_token: dict[int, Word] = {}
    if copies_unknown:
        fixed_by_token.update(_copied_unknowns(tokenizer, token_ids, source))
    fixed_by_token.update(typed)

    word_starts = tokenizer.word_starts(token_ids)
    fixed_by_word = {
        word_index: fixed_by_token[start]
        for word_index, start in enumerate(word_starts)
        if start in fixed_by_token
    }
    keys = word_keys(tokenizer.pieces(token_ids), word_starts)
    return speller.spell(keys, fixed_by_word)


def _copied_unknowns(tokenizer: Tokenizer, token_ids: list[int], source: str) -> dict[int, Word]:
    """Returns what each unknown token of an output stands for in the source, by its index."""
    if tokenizer.unknown not in token_ids:
        return {}
    (source_tokens,) = tokenizer.located([source])
    source_ids = [token for token, _, _ in source_tokens]
    origins = unknown.trace_to_source(token_ids, source_ids, tokenizer.unknown)
    (unknown_piece,) = tokenizer.pieces([tokenizer.unknown])

    words = {}
    for output_index, source_index in origins.items():
        _, start, end = source_tokens[source_index]
        is_spaced = start == 0 or source[start - 1].isspace()
        words[output_index] = Word(unknown_piece, source[start:end].strip(), is_spaced)
    return words


def _split_off_marks(
    token_ids: Iterable[int], first_mark: int
) -> tuple[list[int], dict[int, list[int]]]:
    """Returns the tokens that are not marks, and the marks by the index of the token after them.

    With marks from 100 on, [7, 110, 132, 8] gives [7, 8] and {1: [10, 32]}.
    """
    plain_ids: list[int] = []
    marks_by_token: dict[int, list[int]] = {}
    for token in token_ids:
        if token < first_mark:
            plain_ids.append(token)
        else:
            marks_by_token.setdefault(len(plain_ids), []).append(token - first_mark)
    return plain_ids, marks_by_token


def _decode_between_marks(
    tokenizer: Tokenizer, plain_ids: list[int], marks_by_token: dict[int, list[int]]
) -> str:
    """Returns the text of tokens that hold their own spelling, with the marks' text among them."""
    run_starts = sorted({0, *marks_by_token})
    parts = []
    for start, end in itertools.pairwise([*run_starts, len(plain_ids)]):
        parts.append(_gap_text(marks_by_token.get(start, ())))
        parts.append(tokenizer.raw_text(plain_ids[start:end]).strip())
    return "".join(parts)


def _join_words(words: list[Word], marks_by_word: dict[int, list[int]]) -> str:
    """Returns the text of these words, with marks before some of them or after the last."""
    parts = []
    for index, word in enumerate(words):
        if index in marks_by_word:
            run = marks_by_word[index]
            parts += [_gap_text(run, usual_gap=word.gap), _cased_text(word, run)]
        else:
            parts += [word.gap, word.text]
    parts.append(_gap_text(marks_by_word.get(len(words), ())))
    return "".join(parts)


def _gap_text(run: Sequence[int], usual_gap: str = "") -> str:
    """Returns the text that a run of marks puts between two words.

    Marks of case leave the usual gap as it is. Bytes that make no whole character are left out.
    """
    if all(mark > marks.GLUE for mark in run):
        return usual_gap
    return bytes(mark for mark in run if mark < marks.BYTES).decode(errors="ignore")


def _cased_text(word: Word, run: Sequence[int]) -> str:
    """Returns a word in the case that the run's first mark of case gives it, if there is one."""
    for mark in run:
        if mark in marks.CASES:
            return marks.CASES[mark](word.key)
    return word.text
