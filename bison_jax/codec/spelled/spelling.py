"""This module learns how the training targets spell their words: spacing, case and accents."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from bison_jax.codec.spelled import contexts
from bison_jax.text.privacy import MIN_SOURCES_TO_SAVE
from bison_jax.text.words import Word

# Spellings are copied from a source only if the training targets kept this share of theirs.
_MIN_AGREEMENT_TO_COPY = 0.6
_COUNT_LIMIT = 2**63  # A file with a count as large as this is damaged.

# An observation is a context, and the value that was seen in it.
Observation = tuple[str, Any]
# A table maps a context to its commonest value, that value's count, and the context's count.
CountTable = dict[str, tuple[Any, int, int]]


@dataclass(frozen=True)
class Spelling:
    """These are the rules of spelling, which are saved as spelling.json.

    With empty tables they still copy from the source, and place spaces as English does.
    """

    forms: CountTable = field(default_factory=dict)  # how a word is written
    spaces: CountTable = field(default_factory=dict)  # whether a space stands before it
    capitals: CountTable = field(default_factory=dict)  # whether it starts a sentence with one
    copies_forms: bool = True  # whether a word is written as the source has it
    copies_spaces: bool = True  # whether two words are spaced as the source has them

    def is_well_formed(self) -> bool:
        """Returns whether the fields, which may come from a damaged file, can be used."""
        return (
            isinstance(self.copies_forms, bool)
            and isinstance(self.copies_spaces, bool)
            and _is_table_of(self.forms, str)
            and _is_table_of(self.spaces, bool)
            and _is_table_of(self.capitals, bool)
        )


def _is_table_of(table: object, value_type: type) -> bool:
    return isinstance(table, dict) and all(_is_entry_of(row, value_type) for row in table.values())


def _is_entry_of(entry: object, value_type: type) -> bool:
    if not isinstance(entry, (list, tuple)):
        return False
    if [type(member) for member in entry] != [value_type, int, int]:
        return False
    value, value_count, context_count = entry
    return value != "" and 0 <= value_count <= context_count < _COUNT_LIMIT


class _Counts:
    """Counts the observations for one table. Two tables may have contexts of the same name."""

    def __init__(self) -> None:
        self._observations: Counter[Observation] = Counter()
        self._rows_by_context: Counter[str] = Counter()

    def add_row(self, observations: list[Observation]) -> None:
        self._observations.update(observations)
        self._rows_by_context.update({context for context, _ in observations})

    def table_to_save(self) -> CountTable:
        return {
            context: entry
            for context, entry in tabulate(self._observations).items()
            if self._rows_by_context[context] >= MIN_SOURCES_TO_SAVE
        }


def learn_spelling(pairs: Iterable[tuple[list[Word], list[Word]]], parent: Spelling) -> Spelling:
    """Learns from the words of sources and their targets.

    Each pair must be of another source, as text/privacy.py explains. A context that they do not
    show keeps its entry in `parent`.
    """
    forms = _Counts()
    spaces = _Counts()
    capitals = _Counts()
    # These count how often a target agrees with its source (True), and how often not (False).
    form_agreement: Counter[bool] = Counter()
    space_agreement: Counter[bool] = Counter()

    for source, target in pairs:
        self_spelt = contexts.self_spelt_indices(target)
        forms.add_row(_observe_forms(target, self_spelt))
        spaces.add_row(_observe_spaces(target))
        capitals.add_row(_observe_capitals(target))
        form_agreement.update(_compare_forms(source, [target[i] for i in self_spelt]))
        space_agreement.update(_compare_spaces(source, target))

    return Spelling(
        forms=parent.forms | _without_needless_neighbours(forms.table_to_save()),
        spaces=parent.spaces | spaces.table_to_save(),
        capitals=parent.capitals | capitals.table_to_save(),
        copies_forms=form_agreement[True] >= _MIN_AGREEMENT_TO_COPY * form_agreement.total(),
        copies_spaces=space_agreement[True] >= _MIN_AGREEMENT_TO_COPY * space_agreement.total(),
    )


def tabulate(counts: Counter[Observation]) -> CountTable:
    """Finds each context's commonest value. Of values that tie, the first seen is taken."""
    table: CountTable = {}
    for (context, value), count in counts.most_common():
        best_value, best_count, total = table.get(context, (value, count, 0))
        table[context] = (best_value, best_count, total + count)
    return table


def _observe_forms(words: list[Word], indices: list[int]) -> list[Observation]:
    keys = [word.key for word in words]
    observations = []
    for i in indices:
        for context in contexts.form_contexts(keys, i):
            observations.append((context, words[i].text))
    return observations


def _observe_spaces(words: list[Word]) -> list[Observation]:
    keys = [word.key for word in words]
    shapes = contexts.shapes_of(keys)
    observations = []
    for i in range(1, len(words)):
        if contexts.may_touch(shapes[i - 1], shapes[i]):
            for context in contexts.space_contexts(keys, shapes, i):
                observations.append((context, words[i].spaced))
    return observations


def _observe_capitals(words: list[Word]) -> list[Observation]:
    observations = []
    for i, word in enumerate(words):
        if word.key[0].islower():  # A cased model writes its own capitals.
            for context in contexts.capital_contexts(words, i):
                observations.append((context, word.text[0].isupper()))
    return observations


def _compare_forms(source: list[Word], target: list[Word]) -> list[bool]:
    """Returns, for each word that the source writes with case or accents, if the target agrees."""
    in_source = {word.key: word.text for word in source if word.text != word.key}
    return [word.text == in_source[word.key] for word in target if word.key in in_source]


def _compare_spaces(source: list[Word], target: list[Word]) -> list[bool]:
    """Returns, for each pair of neighbours that both texts have, if they space it alike."""
    in_source = contexts.optional_spaces(source)
    in_target = contexts.optional_spaces(target)
    return [in_source[pair] == in_target[pair] for pair in in_source.keys() & in_target.keys()]


def _without_needless_neighbours(forms: CountTable) -> CountTable:
    """Drops the contexts with a neighbour of each word that is always written the same way."""
    needed = {}
    for context, entry in forms.items():
        lone_context = contexts.lone_context(contexts.key_in(context))
        _, usual_count, word_count = forms[lone_context]
        if context.startswith("=") or usual_count < word_count:
            needed[context] = entry
    return needed
