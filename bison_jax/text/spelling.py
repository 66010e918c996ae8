"""Readable text from a tokeniser's words: spacing, case and accents.

They are copied from the source where it has the same words, and else follow what the training
targets showed in the same context.
"""

import collections
import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_COMMON = 20  # occurrences in the targets, from which one lone word of a source changes nothing
FEWEST_ROWS = 3  # that must hold a word for it to be saved, since a rare one may be a secret
_TRUSTED = 0.6  # the share of a source's spellings that targets must keep, for it to be copied
_CONTRACTIONS = {"s", "t", "d", "m", "re", "ve", "ll"}
_APOSTROPHES = ("'", "\u2019")


class Word(NamedTuple):
    key: str  # as the model has it: "cafe"
    text: str  # as it was written: "Café"
    spaced: bool  # a space stood before it

    @property
    def gap(self) -> str:
        return " " if self.spaced else ""


# A context to what was most often seen in it, how often that was, and how often the context was.
Counts = dict[str, tuple[Any, int, int]]


@dataclass(frozen=True)
class Spelling:
    """Saved as spelling.json. Empty, it still copies from the source and spaces as English does."""

    forms: Counts = field(default_factory=dict)
    spaces: Counts = field(default_factory=dict)
    capitals: Counts = field(default_factory=dict)  # at the start of a sentence
    copies_forms: bool = True
    copies_spaces: bool = True

    def is_well_formed(self) -> bool:
        def holds(table: object, kind: type) -> bool:
            return isinstance(table, dict) and all(
                isinstance(row, (list, tuple))
                and list(map(type, row)) == [kind, int, int]
                and row[0] != ""
                and 0 <= row[1] <= row[2] < 2**63
                for row in table.values()
            )

        flags = isinstance(self.copies_forms, bool) and isinstance(self.copies_spaces, bool)
        tables = ((self.forms, str), (self.spaces, bool), (self.capitals, bool))
        return flags and all(itertools.starmap(holds, tables))


def learn(pairs: Iterable[tuple[list[Word], list[Word]]], parent: Spelling) -> Spelling:
    """From the words of sources and their targets. What they do not show stays as in `parent`."""
    counters = [collections.Counter[tuple[str, Any]]() for _ in range(3)]
    rows_with = collections.Counter[str]()  # each context
    kept_forms, kept_spaces = collections.Counter[bool](), collections.Counter[bool]()
    for source, target in pairs:
        inner = _inner(target)
        seen = (_forms_seen(target, inner), _spaces_seen(target), _capitals_seen(target))
        for counter, observations in zip(counters, map(list, seen), strict=True):
            counter.update(observations)
            rows_with.update({context for context, _ in observations})
        written = {word.key: word.text for word in source if word.text != word.key}
        shared = (target[i] for i in inner if target[i].key in written)
        kept_forms.update(written[word.key] == word.text for word in shared)
        gaps, own = _gaps(source), _gaps(target)
        kept_spaces.update(gaps[pair] == own[pair] for pair in gaps.keys() & own.keys())
    forms, spaces, capitals = (
        {context: row for context, row in table.items() if rows_with[context] >= FEWEST_ROWS}
        for table in map(_table, counters)
    )

    def is_telling(context: str) -> bool:
        _, agreeing, word_seen = forms["= " + context.split(" ")[1]]
        return context.startswith("=") or agreeing < word_seen

    return Spelling(
        forms=parent.forms | {key: row for key, row in forms.items() if is_telling(key)},
        spaces=parent.spaces | spaces,
        capitals=parent.capitals | capitals,
        copies_forms=kept_forms[True] >= _TRUSTED * kept_forms.total(),
        copies_spaces=kept_spaces[True] >= _TRUSTED * kept_spaces.total(),
    )


class Speller:
    """Spells the outputs for one source."""

    def __init__(self, spelling: Spelling, source: list[Word]) -> None:
        self._spelling, self._source_keys = spelling, [word.key for word in source]
        self._copyable: dict[str, list[tuple[int, str]]] = {}  # each word's places and forms
        for i in _worth_copying(spelling, source):
            self._copyable.setdefault(source[i].key, []).append((i, source[i].text))
        self._gaps = _gaps(source) if spelling.copies_spaces else {}

    def words(self, keys: list[str], typed: Mapping[int, Word]) -> list[Word]:
        """Those in `typed`, by their index, stay as they were typed."""
        spelling, shapes, words = self._spelling, _shapes(keys), list[Word]()
        for i, key in enumerate(keys):
            if i == 0:
                spaced = False
            elif not _may_touch(shapes[i - 1], shapes[i]):
                spaced = True
            elif i in typed:
                spaced = typed[i].spaced
            elif (keys[i - 1], key) in self._gaps:
                spaced = self._gaps[keys[i - 1], key]
            else:
                usual = _usual_space(keys, shapes, i)
                spaced = _surest(spelling.spaces, _space_contexts(keys, shapes, i), usual)
            words.append(Word(key, typed[i].text if i in typed else self._form(keys, i), spaced))
            starts = _capital_contexts(words, i)
            if starts and i not in typed and _surest(spelling.capitals, starts, False):
                words[i] = words[i]._replace(text=_capitalised(words[i].text))
        return words

    def _form(self, keys: list[str], i: int) -> str:
        forms, (alone, *with_neighbour) = self._spelling.forms, _form_contexts(keys, i)
        usual, _, seen = forms.get(alone, (keys[i], 0, 0))
        learnt, places = _surest(forms, with_neighbour), self._copyable.get(keys[i], ())
        if all(text == (learnt or usual) for _, text in places):  # as for most words
            return str(learnt or usual)
        shown = ((x, text) for j, text in places for x in _form_contexts(self._source_keys, j))
        copied = _table(collections.Counter(shown))
        return str(
            _surest(copied, with_neighbour)
            or learnt
            or (seen < _COMMON and _surest(copied, [alone]))
            or usual
        )


def _worth_copying(spelling: Spelling, source: list[Word]) -> list[int]:
    """A sentence's first capital is, only where the word looks like a name."""
    if not spelling.copies_forms:
        return []
    inner = set(_inner(source))

    def is_name(i: int) -> bool:
        seen = spelling.forms.get(f"= {source[i].key}", ("", 0, 0))[2]
        is_followed_by_name = i + 1 < len(source) and source[i + 1].text.istitle()
        return not seen or (seen < _COMMON and is_followed_by_name)

    return [i for i in range(len(source)) if i in inner or is_name(i)]


def _inner(words: list[Word]) -> list[int]:
    """The words whose spelling is their own, and not that of a sentence's start."""
    capitals = (i for i, word in enumerate(words) if word.text.istitle())
    starts = {i for i in capitals if _capital_contexts(words, i)}
    return [i for i in range(len(words)) if i not in starts]


def _forms_seen(words: list[Word], places: list[int]) -> Iterator[tuple[str, str]]:
    keys = [word.key for word in words]
    return ((context, words[i].text) for i in places for context in _form_contexts(keys, i))


def _spaces_seen(words: list[Word]) -> Iterator[tuple[str, bool]]:
    keys = [word.key for word in words]
    shapes = _shapes(keys)
    for i in range(1, len(words)):
        if _may_touch(shapes[i - 1], shapes[i]):
            yield from ((context, words[i].spaced) for context in _space_contexts(keys, shapes, i))


def _capitals_seen(words: list[Word]) -> Iterator[tuple[str, bool]]:
    for i, word in enumerate(words):
        if word.key[0].islower():  # A cased model writes its own capitals.
            for context in _capital_contexts(words, i):
                yield context, word.text[0].isupper()


def _form_contexts(keys: list[str], i: int) -> list[str]:
    contexts = [f"= {keys[i]}"]
    if i > 0:
        contexts.append(f"< {keys[i]} {keys[i - 1]}")
    if i + 1 < len(keys):
        contexts.append(f"> {keys[i]} {keys[i + 1]}")
    return contexts


def _space_contexts(keys: list[str], shapes: list[str], i: int) -> list[str]:
    return [
        f"words {keys[i - 1]} {keys[i]}",
        f"left {keys[i - 1]} {shapes[i]}",
        f"right {shapes[i - 1]} {keys[i]}",
        f"shapes {shapes[i - 1]} {shapes[i]}",
        f"wide {' '.join(shapes[max(i - 2, 0) : i + 2])}",
    ]


def _capital_contexts(words: list[Word], i: int) -> list[str]:
    """None, unless a sentence may start at `i`."""
    if i == 0:
        return ["start"]
    if words[i - 1].key not in (".", "!", "?") or not words[i].spaced:
        return []
    return [words[i - 1].key, " ".join(word.key for word in words[max(i - 2, 0) : i])]


def _gaps(words: list[Word]) -> dict[tuple[str, str], bool]:
    """Whether a space stands between two words, where it need not."""
    shapes = _shapes([word.key for word in words])
    return {
        (words[i - 1].key, words[i].key): words[i].spaced
        for i in range(1, len(words))
        if _may_touch(shapes[i - 1], shapes[i])
    }


def _shapes(keys: list[str]) -> list[str]:
    """Word, number, ideograph, or the mark itself; a straight quote as opening or closing."""
    quotes = itertools.cycle("\u201c\u201d")
    return [next(quotes) if key == '"' else _shape(key) for key in keys]


@functools.lru_cache(maxsize=2**16)
def _shape(key: str) -> str:
    if len(key) > 1 or key.isalnum():
        is_ideograph = len(key) == 1 and unicodedata.name(key, "").startswith("CJK")
        return "ideograph" if is_ideograph else "number" if key[-1].isdigit() else "word"
    # BERT splits off punctuation and ASCII's symbols, but not a sign such as £.
    return key if key.isascii() or unicodedata.category(key).startswith("P") else "word"


def _may_touch(left: str, right: str) -> bool:
    return left not in ("word", "number") or right not in ("word", "number")


def _usual_space(keys: list[str], shapes: list[str], i: int) -> bool:
    left, right = shapes[i - 1], shapes[i]
    following = keys[i + 1] if i + 1 < len(keys) else ""
    return not (
        right in ".,!?;:%)]}\u201d-/"
        or left in "([{$#\u201c-/"
        or "ideograph" in (left, right)
        or (right in _APOSTROPHES and following in _CONTRACTIONS)
        or (left in _APOSTROPHES and keys[i] in _CONTRACTIONS)
        or (left in ".,:" and i > 1 and shapes[i - 2] == right == "number")
    )


def _capitalised(text: str) -> str:
    """Leaves alone what has capitals of its own, like "iPhone", and what has none, like "ß"."""
    capitalised = text[0].upper() + text[1:]
    return capitalised if capitalised.lower() == text else text


def _table(seen: collections.Counter[tuple[str, Any]]) -> Counts:
    table: Counts = {}
    for (context, value), count in seen.most_common():
        best, best_count, total = table.get(context, (value, count, 0))
        table[context] = (best, best_count, total + count)
    return table


def _surest(table: Counts, contexts: list[str], default: Any = None) -> Any:
    best, highest = default, -1.0
    for context in contexts:
        if (row := table.get(context)) and (sureness := row[1] / (row[2] + 1)) > highest:
            best, highest = row[0], sureness
    return best
