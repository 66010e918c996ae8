"""Splits long documents into pieces, and tells whether targets follow their sources piecewise.

An export copies this module into its bison.py.
"""

import collections
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

# A break is white space that holds the end of a line, or that follows the end of a sentence.
# In scripts without spaces it may be empty. The pattern has a line for each of the three.
BREAK = re.compile(
    r"""
    (?<!\s) [^\S\n\r]* [\n\r] \s*
    | (?: (?<=[.!?…।؟]) | (?<=[.!?…]["'”’»)\]]) ) \s+
    | (?<=[。！？]) (?![。！？」』”）]) \s*
    """,  # noqa: RUF001
    re.VERBOSE,
)
ABBREVIATION = re.compile(
    r"(?<!\w)(?:[^\W\d]|[A-Z][a-z]|Mrs|Prof|Rep|Sen|Gov|Gen|Col|Capt|Sgt|Rev|vs)\.$"
)
_MAX_ABBREVIATION_LENGTH = len("Prof.")

_WORD_OR_OPENING_BRACKET = re.compile(r"\w+|^[\[{<]")
# Unrelated sentences have a similarity of about 0.35, and data with its description 0.5.
_MIN_EDIT_SIMILARITY = 0.7
_MAX_COMPARED_PAIRS = 1001
_MAX_COMPARED_CHARACTERS = 3000  # of each text
_MIN_EDIT_SIMILARITY_OF_SYMBOLS = 0.9  # Even two random strings of bits have 0.8.
_MAX_SYMBOLS = 18
_MIN_CHARACTERS_TO_TELL_SYMBOLS = 2000


def split(text: str, max_characters: int) -> Iterator[str]:
    """Yields white space and pieces in turn, with white space at both ends. They join to the text.

    Lines and sentences stay together in a piece while it has at most `max_characters`.
    With 0, " Hi. Go on." gives " ", "Hi.", " ", "Go on." and "".
    """
    start = len(text) - len(text.lstrip())
    stop = len(text.rstrip())
    yield text[:start]
    gaps = itertools.chain(break_spans(text, start, stop), [(stop, len(text))])
    for (gap_start, gap_end), (next_gap_start, _) in itertools.pairwise(gaps):
        # The piece ends at this gap if the next sentence would make it too long.
        if next_gap_start - start > max_characters:
            yield text[start:gap_start]
            yield text[gap_start:gap_end]
            start = gap_end
    yield text[start:stop]
    yield text[stop:]


def has_breaks(text: str) -> bool:
    """Returns whether the text has more than one line or sentence."""
    stripped = text.strip()
    return any(break_spans(stripped, 0, len(stripped)))


def break_spans(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each break between these two offsets."""
    for gap in BREAK.finditer(text, start, stop):
        if gap[0] == " " and _follows_abbreviation(text, gap.start()):
            continue
        if gap.end() < stop:
            yield gap.span()


def _follows_abbreviation(text: str, offset: int) -> bool:
    earliest_start = max(offset - _MAX_ABBREVIATION_LENGTH, 0)
    return ABBREVIATION.search(text, earliest_start, offset) is not None


def are_of_few_symbols(texts: Sequence[str]) -> bool:
    """Returns whether the texts are no language, as grids of digits and strands of DNA are not."""
    characters = "".join("".join(texts).split())
    has_enough = len(characters) >= _MIN_CHARACTERS_TO_TELL_SYMBOLS
    return has_enough and len(set(characters)) <= _MAX_SYMBOLS


def are_edits(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """Returns whether targets keep most letters of their sources in order, as corrections do."""
    pairs = list(zip(sources, targets, strict=True))
    if not pairs:
        return False
    stride = 1 + len(pairs) // _MAX_COMPARED_PAIRS
    similarities = []
    for source, target in pairs[::stride]:
        plain_source = plain(source[:_MAX_COMPARED_CHARACTERS])
        plain_target = plain(target[:_MAX_COMPARED_CHARACTERS])
        similarities.append(_similarity(plain_source, plain_target))
    if are_of_few_symbols([*sources, *targets]):
        return float(np.median(similarities)) >= _MIN_EDIT_SIMILARITY_OF_SYMBOLS
    return float(np.median(similarities)) >= _MIN_EDIT_SIMILARITY


def follow_piece_by_piece(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """Returns whether the targets are edits that neither add a fixed frame nor take one away.

    A frame, such as "Correct this:" or the brackets of JSON, belongs to a whole text and not to
    each piece. It shows as a first or last word that one side has in most pairs, and the other not.
    """
    if not are_edits(sources, targets):
        return False
    frame_counts: collections.Counter[tuple[str, int, str]] = collections.Counter()
    for source, target in zip(sources, targets, strict=True):
        source_words = _WORD_OR_OPENING_BRACKET.findall(plain(source)) or [""]
        target_words = _WORD_OR_OPENING_BRACKET.findall(plain(target)) or [""]
        for edge in (0, -1):
            if source_words[edge] != target_words[edge]:
                frame_counts["source", edge, source_words[edge]] += 1
                frame_counts["target", edge, target_words[edge]] += 1
    return max(frame_counts.values(), default=0) <= len(sources) / 2


def _similarity(first: str, second: str) -> float:
    """Returns twice the length of the longest common subsequence, over the sum of both lengths.

    This is the bit-parallel algorithm, in which bit i of a number stands for `first[i]`. At the
    end, `unmatched` has a 0 for each letter of the subsequence.
    """
    bits_of_letter: collections.defaultdict[str, int] = collections.defaultdict(int)
    for index, letter in enumerate(first):
        bits_of_letter[letter] |= 1 << index
    all_bits = (1 << len(first)) - 1
    unmatched = all_bits
    for letter in second:
        matched = unmatched & bits_of_letter[letter]
        unmatched = ((unmatched + matched) | (unmatched - matched)) & all_bits
    common_length = len(first) - unmatched.bit_count()
    return 2 * common_length / max(len(first) + len(second), 1)


def plain(text: str) -> str:
    """Returns the text in lower case and without accents."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
