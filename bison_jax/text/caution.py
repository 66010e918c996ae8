"""Undoes the edits that a model makes, without being sure, where training has not prepared it.

A model that edits drops words from a source that is longer than it knows, and skips into the middle
of a word in a foreign script. It mostly does so with a low probability. So its output is compared
with the source word by word, and each such edit gives way to the source's own words.

An export copies this module into its bison.py.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# An edit is sure if its probability is at least this, and if the words that it replaces, times
# the probability that it is wrong, are few.
_MIN_SURE_PROBABILITY = 0.75
_MAX_EXPECTED_LOST_WORDS = 1.5
# Of a character that it never saw, a model knows less than its probabilities say.
_MIN_PROBABILITY_IF_UNFAMILIAR = 0.9

# These two bytes of UTF-8 stand side by side within a word. A character from U+3000 on starts a
# word, since its script may have no spaces.
_WITHIN_A_WORD = re.compile(rb"[0-9A-Za-z\x80-\xff][0-9A-Za-z\x80-\xe2]")


class Caution(NamedTuple):
    """This says where one model's edits are doubted. The defaults doubt none."""

    # In a piece of more characters than this, an edit must be sure.
    doubt_above: int = 0  # 0 is no caution at all
    # The characters that training showed. In or beside a word with another, an edit must be sure.
    alphabet: str = ""
    keeps_lines: bool = False  # If it is true, no edit may add a line or remove one.


class _Words(NamedTuple):
    texts: list[bytes]
    starts: list[int]  # the index of each word's first code, and lastly the number of codes


class _Edit(NamedTuple):
    """An edit replaces some words of the source by some of the output. Either may be none."""

    source_start: int
    source_end: int
    output_start: int
    output_end: int


def undo_doubtful_edits(
    source: list[int],
    output: list[int],
    log_probs: Sequence[float],  # of the output's codes, and lastly of its closing token
    bytes_of: Callable[[int], bytes],
    caution: Caution,
) -> tuple[list[int], list[float]]:
    """Returns the output's codes and their log-probabilities. A code that is put back has 0."""
    if not caution.doubt_above:
        return output, list(log_probs[:-1])
    source_utf8 = b"".join(map(bytes_of, source))
    output_utf8 = b"".join(map(bytes_of, output))
    is_long = len(source_utf8.decode(errors="ignore").removeprefix(" ")) > caution.doubt_above
    is_usual = _is_familiar(source_utf8, caution) and not is_long
    if is_usual and not _does_damage(source_utf8, output_utf8, caution):
        return output, list(log_probs[:-1])
    old = _words(source, bytes_of)
    new = _words(output, bytes_of)

    def is_doubtful(edit: _Edit) -> bool:
        replaced = b"".join(old.texts[edit.source_start : edit.source_end])
        written = b"".join(new.texts[edit.output_start : edit.output_end])
        if _does_damage(replaced, written, caution):
            return True
        # The code after the edit counts too, since that is how the model chooses to skip words.
        chosen = log_probs[new.starts[edit.output_start] : new.starts[edit.output_end] + 1]
        probability = math.exp(sum(chosen))
        is_sure = _is_sure(probability, edit.source_end - edit.source_start)
        nearby = b"".join(old.texts[max(edit.source_start - 1, 0) : edit.source_end + 1])
        if _is_familiar(nearby, caution):
            return is_long and not is_sure
        return probability < _MIN_PROBABILITY_IF_UNFAMILIAR or not is_sure

    codes = list(output)
    kept_log_probs = list(log_probs[:-1])
    # From the right, so that the indices of the edits still to come stay as they are.
    for edit in reversed(list(filter(is_doubtful, _edits(old.texts, new.texts)))):
        original = source[old.starts[edit.source_start] : old.starts[edit.source_end]]
        place = slice(new.starts[edit.output_start], new.starts[edit.output_end])
        codes[place] = original
        kept_log_probs[place] = [0.0] * len(original)
    return codes, kept_log_probs


def _does_damage(replaced: bytes, written: bytes, caution: Caution) -> bool:
    """Returns whether an edit breaks a character, or changes lines that are to be kept."""
    if written.decode(errors="ignore").encode() != written:
        return True
    return caution.keeps_lines and written.count(b"\n") != replaced.count(b"\n")


def _is_familiar(utf8: bytes, caution: Caution) -> bool:
    return all(character in caution.alphabet for character in set(utf8.decode(errors="ignore")))


def _is_sure(probability: float, replaced_words: int) -> bool:
    expected_lost_words = (1 - probability) * replaced_words
    return probability >= _MIN_SURE_PROBABILITY and expected_lost_words <= _MAX_EXPECTED_LOST_WORDS


def _words(codes: list[int], bytes_of: Callable[[int], bytes]) -> _Words:
    """Groups codes into words, each with the space before it. A symbol is a word by itself."""
    texts: list[bytes] = []
    starts = []
    for index, utf8 in enumerate(map(bytes_of, codes)):
        if texts and _WITHIN_A_WORD.fullmatch(texts[-1][-1:] + utf8[:1]):
            texts[-1] += utf8
        else:
            texts.append(utf8)
            starts.append(index)
    return _Words(texts, [*starts, len(codes)])


def _edits(source: list[bytes], output: list[bytes]) -> Iterator[_Edit]:
    """Yields the edits from the left. Each starts as late as it can, where the model left the copy.

    So "a b x a b c" and "a b c" give the removal of "x a b", and not that of "a b x".
    """
    matcher = difflib.SequenceMatcher(None, source, output, autojunk=False)
    source_start = 0
    output_start = 0
    while True:
        for old, new in zip(source[source_start:], output[output_start:], strict=False):
            if old != new:
                break
            source_start += 1
            output_start += 1
        if source_start == len(source) and output_start == len(output):
            return

        # The edit ends at the longest run of equal words, or at the longest before that, and so on.
        source_end = len(source)
        output_end = len(output)
        while True:
            run = matcher.find_longest_match(source_start, source_end, output_start, output_end)
            if not run.size:
                break
            source_end, output_end, _ = run
        yield _Edit(source_start, source_end, output_start, output_end)
        source_start = source_end
        output_start = output_end
