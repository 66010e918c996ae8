"""A context describes the surroundings of a word, as a string under which spellings are counted.

The contexts are the keys of spelling.json, so their wording must not change.
"""

import functools
import unicodedata

from bison_jax.text.words import Word

# The shapes of words. Punctuation is its own shape.
WORD = "word"
NUMBER = "number"
IDEOGRAPH = "ideograph"
OPENING_QUOTE = "\u201c"
CLOSING_QUOTE = "\u201d"

_SEPARATED_SHAPES = (WORD, NUMBER)  # Without a space, two of these would be one word.
_SENTENCE_ENDS = (".", "!", "?")
_SHAPE_CACHE_SIZE = 2**16


def lone_context(key: str) -> str:
    """Returns the context that is a word by itself, whatever its neighbours are."""
    return f"= {key}"


def key_in(form_context: str) -> str:
    """Returns the key of the word that one of the `form_contexts` is about."""
    return form_context.split(" ")[1]


def form_contexts(keys: list[str], i: int) -> list[str]:
    """Returns the contexts that decide the case and accents of word `i`.

    The first is the word alone, and the others have a neighbour. In "at the mill", "the" has
    "= the", "< the at" and "> the mill".
    """
    contexts = [lone_context(keys[i])]
    if i > 0:
        contexts.append(f"< {keys[i]} {keys[i - 1]}")
    if i + 1 < len(keys):
        contexts.append(f"> {keys[i]} {keys[i + 1]}")
    return contexts


def space_contexts(keys: list[str], shapes: list[str], i: int) -> list[str]:
    """Returns the contexts that decide whether a space stands before word `i`."""
    two_shapes_each_side = " ".join(shapes[max(i - 2, 0) : i + 2])
    return [
        f"words {keys[i - 1]} {keys[i]}",
        f"left {keys[i - 1]} {shapes[i]}",
        f"right {shapes[i - 1]} {keys[i]}",
        f"shapes {shapes[i - 1]} {shapes[i]}",
        f"wide {two_shapes_each_side}",
    ]


def capital_contexts(words: list[Word], i: int) -> list[str]:
    """Returns the contexts that decide whether word `i` gets the capital of a sentence.

    There are none unless a sentence may start there.
    """
    if i == 0:
        return ["start"]
    previous_key = words[i - 1].key
    if previous_key not in _SENTENCE_ENDS or not words[i].spaced:
        return []
    previous_two_keys = " ".join(word.key for word in words[max(i - 2, 0) : i])
    return [previous_key, previous_two_keys]


def self_spelt_indices(words: list[Word]) -> list[int]:
    """Returns the indices of all words but those whose capital may be only a sentence's."""
    return [
        i
        for i, word in enumerate(words)
        if not (word.text.istitle() and capital_contexts(words, i))
    ]


def optional_spaces(words: list[Word]) -> dict[tuple[str, str], bool]:
    """Maps the keys of two neighbours that may touch to whether a space stands between them."""
    shapes = shapes_of([word.key for word in words])
    return {
        (words[i - 1].key, words[i].key): words[i].spaced
        for i in range(1, len(words))
        if may_touch(shapes[i - 1], shapes[i])
    }


def may_touch(left_shape: str, right_shape: str) -> bool:
    """Returns whether words of these shapes can be told apart without a space between them."""
    return left_shape not in _SEPARATED_SHAPES or right_shape not in _SEPARATED_SHAPES


def shapes_of(keys: list[str]) -> list[str]:
    """Returns each word's shape. Straight quotes open and close by turns."""
    shapes = []
    is_in_quotes = False
    for key in keys:
        if key == '"':
            shapes.append(CLOSING_QUOTE if is_in_quotes else OPENING_QUOTE)
            is_in_quotes = not is_in_quotes
        else:
            shapes.append(_shape(key))
    return shapes


@functools.lru_cache(maxsize=_SHAPE_CACHE_SIZE)
def _shape(key: str) -> str:
    if len(key) > 1 or key.isalnum():
        if len(key) == 1 and unicodedata.name(key, "").startswith("CJK"):
            return IDEOGRAPH
        return NUMBER if key[-1].isdigit() else WORD
    # BERT splits off punctuation and ASCII's symbols, but not a sign such as £.
    is_split_off = key.isascii() or unicodedata.category(key).startswith("P")
    return key if is_split_off else WORD
