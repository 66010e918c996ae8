"""This module gives a tokeniser's words their spacing, case and accents.

These are copied from the source where it has the same words. Elsewhere they follow what the
training targets showed in the same context.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from bison_jax.codec.spelled import contexts
from bison_jax.codec.spelled.spelling import CountTable, Observation, Spelling, tabulate
from bison_jax.text.words import Word

# Once the targets have shown a word this often, a lone occurrence in a source changes nothing.
_COMMON_WORD_COUNT = 20

# These say how English places its spaces.
_NO_SPACE_BEFORE = ".,!?;:%)]}" + contexts.CLOSING_QUOTE + "-/"
_NO_SPACE_AFTER = "([{$#" + contexts.OPENING_QUOTE + "-/"
_INSIDE_NUMBERS = ".,:"
_APOSTROPHES = ("'", "\u2019")
_CONTRACTIONS = {"s", "t", "d", "m", "re", "ve", "ll"}


class Speller:
    """A speller spells the outputs for one source."""

    def __init__(self, spelling: Spelling, source: list[Word]) -> None:
        self._spelling = spelling
        self._source_keys = [word.key for word in source]
        self._source_spaces = contexts.optional_spaces(source) if spelling.copies_spaces else {}
        # By key, the index and the text of each word of the source whose form may be copied.
        self._source_forms: dict[str, list[tuple[int, str]]] = {}
        for i in _indices_to_copy(spelling, source):
            self._source_forms.setdefault(source[i].key, []).append((i, source[i].text))

    def spell(self, keys: list[str], typed: Mapping[int, Word]) -> list[Word]:
        """Returns the words with these keys. Those in `typed`, by index, stay as they are typed."""
        shapes = contexts.shapes_of(keys)
        words = []
        for i, key in enumerate(keys):
            is_spaced = self._is_spaced(keys, shapes, i, typed)
            if i in typed:
                words.append(Word(key, typed[i].text, is_spaced))
                continue
            text = self._form(keys, i)
            words.append(Word(key, text, is_spaced))
            if self._gets_capital(words, i):
                words[i] = Word(key, _capitalize(text), is_spaced)
        return words

    def _is_spaced(
        self, keys: list[str], shapes: list[str], i: int, typed: Mapping[int, Word]
    ) -> bool:
        """Returns whether a space stands before word `i`."""
        if i == 0:
            return False
        if not contexts.may_touch(shapes[i - 1], shapes[i]):
            return True
        if i in typed:
            return typed[i].spaced
        neighbours = (keys[i - 1], keys[i])
        if neighbours in self._source_spaces:
            return self._source_spaces[neighbours]
        learnt = _surest_value(self._spelling.spaces, contexts.space_contexts(keys, shapes, i))
        if learnt is not None:
            return learnt
        return _is_spaced_in_english(keys, shapes, i)

    def _gets_capital(self, words: list[Word], i: int) -> bool:
        return bool(_surest_value(self._spelling.capitals, contexts.capital_contexts(words, i)))

    def _form(self, keys: list[str], i: int) -> str:
        """Returns word `i` with its case and accents, taken from the first of these that tells:

        1. the source, where the word has the same neighbour;
        2. the training targets, where it had the same neighbour;
        3. the source anywhere, unless the word was common in the targets;
        4. the training targets anywhere, or else the key itself.
        """
        alone, *with_neighbour = contexts.form_contexts(keys, i)
        usual_form, _, word_count = self._spelling.forms.get(alone, (keys[i], 0, 0))
        form_by_neighbour = _surest_value(self._spelling.forms, with_neighbour)
        learnt_form = form_by_neighbour or usual_form

        occurrences = self._source_forms.get(keys[i], [])
        if all(text == learnt_form for _, text in occurrences):  # This holds for most words.
            return learnt_form

        source_table = self._source_table(occurrences)
        copied_by_neighbour = _surest_value(source_table, with_neighbour)
        if copied_by_neighbour:
            return copied_by_neighbour
        if form_by_neighbour or word_count >= _COMMON_WORD_COUNT:
            return learnt_form
        return _surest_value(source_table, [alone]) or usual_form

    def _source_table(self, occurrences: list[tuple[int, str]]) -> CountTable:
        """Counts how the source writes one word, in each context that it has there."""
        counts: Counter[Observation] = Counter()
        for index, text in occurrences:
            for context in contexts.form_contexts(self._source_keys, index):
                counts[context, text] += 1
        return tabulate(counts)


def _indices_to_copy(spelling: Spelling, source: list[Word]) -> list[int]:
    """Returns the indices of the source's words whose form may be copied.

    A capital at the start of a sentence is copied only if the word looks like a name.
    """
    if not spelling.copies_forms:
        return []
    self_spelt = set(contexts.self_spelt_indices(source))
    return [
        i for i in range(len(source)) if i in self_spelt or _looks_like_name(spelling, source, i)
    ]


def _looks_like_name(spelling: Spelling, source: list[Word], i: int) -> bool:
    entry = spelling.forms.get(contexts.lone_context(source[i].key))
    _, _, word_count = entry or ("", 0, 0)
    if word_count == 0:
        return True
    next_has_capital = i + 1 < len(source) and source[i + 1].text.istitle()
    return word_count < _COMMON_WORD_COUNT and next_has_capital


def _is_spaced_in_english(keys: list[str], shapes: list[str], i: int) -> bool:
    left = shapes[i - 1]
    right = shapes[i]
    if right in _NO_SPACE_BEFORE or left in _NO_SPACE_AFTER:
        return False
    if contexts.IDEOGRAPH in (left, right):
        return False
    next_key = keys[i + 1] if i + 1 < len(keys) else ""
    starts_contraction = right in _APOSTROPHES and next_key in _CONTRACTIONS
    ends_contraction = left in _APOSTROPHES and keys[i] in _CONTRACTIONS
    is_between_numbers = i > 1 and shapes[i - 2] == right == contexts.NUMBER
    continues_number = is_between_numbers and left in _INSIDE_NUMBERS  # as in 3.14 or 10:30
    return not (starts_contraction or ends_contraction or continues_number)


def _capitalize(text: str) -> str:
    """Adds a capital, but not to a word that has one, like "iPhone", or can't, like "ß"."""
    capitalized = text[0].upper() + text[1:]
    return capitalized if capitalized.lower() == text else text


def _surest_value(table: CountTable, candidates: list[str]) -> Any:
    """Returns the value of the candidate context that is surest of it, or None if none is known."""
    best_value = None
    best_certainty = -1.0
    for context in candidates:
        if context not in table:
            continue
        value, value_count, context_count = table[context]
        certainty = value_count / (context_count + 1)  # The 1 makes a rare context less sure.
        if certainty > best_certainty:
            best_value = value
            best_certainty = certainty
    return best_value
