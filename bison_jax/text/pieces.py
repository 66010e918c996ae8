"""Long documents: where they come apart, and whether targets follow their sources there."""

import collections
import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence

# White space that holds a line's end or follows a sentence's. Scripts without spaces need none.
BREAK = re.compile(
    r"""
    (?<!\s) [^\S\n\r]* [\n\r] \s*
    | (?: (?<=[.!?…।؟]) | (?<=[.!?…]["'”’»)\]]) ) \s+
    | (?<=[。！？]) (?![。！？」』”）]) \s*
    """,  # noqa: RUF001
    re.VERBOSE,
)
ABBREVIATION = re.compile(r"(?<!\w)(?:[^\W\d]|[A-Z][a-z]|Mrs|Prof|vs)\.$")
_LEAST_LIKENESS = 0.7  # Unrelated sentences have about 0.35, and data with its description 0.5.
_SAMPLE, _COMPARED = 1001, 3000  # pairs, and characters of each text


def split(text: str, most: int) -> Iterator[str]:
    """White space and pieces in turn, with the first at both ends. Together they are the text.

    Lines and sentences stay together while they have at most so many characters.
    """
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    yield text[:start]
    gaps = itertools.chain(_breaks(text, start, stop), [(stop, len(text))])
    for (end, after), (next_end, _) in itertools.pairwise(gaps):
        if next_end - start > most:
            yield from (text[start:end], text[end:after])
            start = after
    yield from (text[start:stop], text[stop:])


def has_breaks(text: str) -> bool:
    return any(_breaks(text.strip(), 0, len(text.strip())))


def _breaks(text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    for gap in BREAK.finditer(text, start, stop):
        is_within = gap[0] == " " and ABBREVIATION.search(
            text, max(gap.start() - 5, 0), gap.start()
        )
        if gap.end() < stop and not is_within:
            yield gap.span()


def are_edits(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """As in correcting: most letters stay, in their order."""
    pairs = list(zip(sources, targets, strict=True))[:: 1 + len(sources) // _SAMPLE]
    likenesses = [_likeness(plain(a[:_COMPARED]), plain(b[:_COMPARED])) for a, b in pairs]
    return bool(pairs) and statistics.median(likenesses) >= _LEAST_LIKENESS


def follow_piece_by_piece(sources: Sequence[str], targets: Sequence[str]) -> bool:
    """They are edits, and no fixed frame is added or taken."""
    if not are_edits(sources, targets):
        return False
    pairs = [(plain(a), plain(b)) for a, b in zip(sources, targets, strict=True)]
    frames = collections.Counter[tuple[int, int, str]]()
    for pair in pairs:
        words = [re.findall(r"\w+|^[\[{<]", text) or [""] for text in pair]
        for side, edge in itertools.product((0, 1), (0, -1)):
            if words[0][edge] != words[1][edge]:
                frames[side, edge, words[side][edge]] += 1
    return 2 * max(frames.values(), default=0) <= len(pairs)


def _likeness(first: str, second: str) -> float:
    """Twice their longest common subsequence over both lengths. A bit stands for a letter."""
    places = collections.defaultdict[str, int](int)
    for place, letter in enumerate(first):
        places[letter] |= 1 << place
    unmatched = every = (1 << len(first)) - 1
    for letter in second:
        matched = unmatched & places[letter]
        unmatched = ((unmatched + matched) | (unmatched - matched)) & every
    return 2 * (len(first) - unmatched.bit_count()) / max(len(first) + len(second), 1)


def plain(text: str) -> str:
    """Without case and accents."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
