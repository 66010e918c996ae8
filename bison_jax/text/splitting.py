"""Takes a source apart into pieces that are like the training sources of a model that edits.

A model invents text for what is unlike them, or drops it. So it gets one line at a time if it was
trained on single lines, and a list marker passes through unread if training had none.

An export copies this module into its bison.py.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from bison_jax.text.pieces import break_spans, split

Span = tuple[int, int]  # the offsets at which a part of a text starts and ends

LINE_ENDS = re.compile(r"([\n\r\v\f\x85\u2028\u2029]+)")

# A marker starts an item of a list, a heading or a quotation. Several may follow each other.
# Bullets are also dashes, arrows, shapes and emoji.
_BULLET = "[-+*>#\u00b7\u2013\u2014\u2022\u2023\u2190-\u2bff\ufe0f\U0001f300-\U0001faff]+"
_NUMBERING = r"\(?(?:[0-9]{1,3}(?:\.[0-9]{1,3})*|[a-zA-Z]|[ivx]{2,4}|[IVX]{2,4})[.)]"
_BOX = r"\[(?:[ xX]|[0-9]{1,3})\]"
MARKERS = re.compile(rf"(?:\s*(?:{_BULLET}|{_NUMBERING}|{_BOX})\s)+")


class Splitting(NamedTuple):
    """This says how one model's sources are taken apart. The defaults keep each of them whole."""

    # What has more characters than `split_above` is split, into pieces of up to `piece_length`.
    split_above: int = 0  # 0 is never
    piece_length: int = 0
    # Whether a source is split at every end of a line or sentence, however short it is.
    by_line: bool = False
    by_sentence: bool = False
    # What passes through to the output unread.
    passes_spaces: bool = False  # the white space around a piece
    passes_markers: bool = False
    passes_numbers: bool = False  # a line or piece with digits and no letters
    passes_symbols: bool = False  # one with neither


def split_source(source: str, splitting: Splitting, fits: Callable[[str], bool]) -> list[str]:
    """Returns gaps and pieces in turn, with a gap at both ends. They join to the source.

    The model reads the pieces, and the gaps pass through. `fits` tells whether it can read a text
    whole. "1. Who? :)" may give "1. ", "Who?" and " :)".
    """
    if not splitting.split_above or not source.strip():
        return ["", source, ""]

    # The length is judged last, so that each line of a document is read as it would be by itself.
    at_length = functools.partial(_at_length, fits=fits)
    spans = [(0, len(source))]
    for divide in (_at_lines, _at_sentences, _what_is_read, at_length, _what_is_read):
        spans = [
            (offset + start, offset + end)
            for offset, stop in spans
            for start, end in divide(source[offset:stop], splitting)
        ]

    parts = []
    gap_start = 0
    for start, end in spans:
        parts += [source[gap_start:start], source[start:end]]
        gap_start = end
    return [*parts, source[gap_start:]]


def sentence_gaps(line: str) -> Iterator[Span]:
    """Yields the white space after each sentence that has surely ended.

    In a line with capitals, "Inc. was" and "Jan. 5" go on. So does any line after "...". A marker
    is no sentence.
    """
    start = _markers_end(line, 0)
    has_capitals = line[start:].lstrip()[:1].isupper()
    for gap_start, gap_end in break_spans(line, start, len(line.rstrip())):
        if gap_start < start:  # It is within the markers of this sentence.
            continue
        start = _markers_end(line, gap_end)
        first = line[gap_end]
        goes_on = has_capitals and (first.islower() or "0" <= first <= "9")
        goes_on |= line.endswith(("..", "…"), 0, gap_start)
        if start > gap_end or not goes_on:
            yield gap_start, gap_end


def is_number(text: str) -> bool:
    """Returns whether the text has digits and no letters."""
    return not any(map(str.isalpha, text)) and any(map(str.isalnum, text))


def is_symbols(text: str) -> bool:
    """Returns whether the text has neither letters nor digits, and is not blank."""
    return not any(map(str.isalnum, text)) and bool(text.strip())


def _at_lines(text: str, splitting: Splitting) -> Iterator[Span]:
    """Divides at every line, or else around the lines that pass through and before markers."""
    parts = LINE_ENDS.split(text)  # lines and their ends in turn
    gaps = []
    offset = 0
    for line, ends, next_line in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
        gap_start = offset + len(line)
        offset = gap_start + len(ends)
        starts_item = splitting.passes_markers and _markers_end(next_line, 0) > 0
        is_beside_unread = _passes(line, splitting) or _passes(next_line, splitting)
        if splitting.by_line or starts_item or is_beside_unread:
            gaps.append((gap_start, offset))
    return _between(text, gaps)


def _at_sentences(text: str, splitting: Splitting) -> Iterator[Span]:
    return _between(text, sentence_gaps(text) if splitting.by_sentence else ())


def _what_is_read(text: str, splitting: Splitting) -> Iterator[Span]:
    """Yields the text's span without what passes through, unless that is all of it."""
    start = _markers_end(text, 0) if splitting.passes_markers else 0
    end = len(text)
    if splitting.passes_spaces:
        start = len(text) - len(text[start:].lstrip())
        end = len(text.rstrip())
    rest = text[start:end]
    if rest.strip() and not _passes(rest, splitting):
        yield start, end


def _at_length(text: str, splitting: Splitting, fits: Callable[[str], bool]) -> Iterator[Span]:
    if len(text) <= splitting.split_above and fits(text):
        yield 0, len(text)
        return
    offset = 0
    for index, part in enumerate(split(text, splitting.piece_length)):
        if index % 2 == 1:
            yield offset, offset + len(part)
        offset += len(part)


def _between(text: str, gaps: Iterable[Span]) -> Iterator[Span]:
    start = 0
    for gap_start, gap_end in gaps:
        yield start, gap_start
        start = gap_end
    yield start, len(text)


def _markers_end(text: str, start: int) -> int:
    markers = MARKERS.match(text, start)
    return markers.end() if markers else start


def _passes(text: str, splitting: Splitting) -> bool:
    if splitting.passes_numbers and is_number(text):
        return True
    return splitting.passes_symbols and is_symbols(text)
