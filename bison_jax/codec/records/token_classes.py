"""Sorts tokens into classes, which tell where a word or a number ends, and what a number is."""

import unicodedata
from typing import Any

import numpy as np

from bison_jax.text.tokenizer import Tokenizer

OTHER = 0
LETTERS = 1
EXPONENT = 2  # the letter e
DIGITS = 3
POINT = 4
SEPARATOR = 5  # any other sign that can stand within a number, a time or a fraction
MINUS = 6
PLUS = 7
LATER_BYTE = 8  # of a character that is spelt in bytes
CLASS_COUNT = 9

# In UTF-8 these begin nearly all letters beyond ASCII, and few signs. 0xE2 begins most of those.
_FIRST_BYTES_OF_LETTERS = {*range(0xC3, 0xEE)} - {0xE2}
_LATER_BYTES = range(0x80, 0xC0)

_CLASS_BY_SPELLING = {
    "e": EXPONENT,
    "E": EXPONENT,
    ".": POINT,
    ",": SEPARATOR,
    ":": SEPARATOR,
    "/": SEPARATOR,
    "-": MINUS,
    "+": PLUS,
}

# The kinds of cut, as bits. A value that starts or ends at a cut is a part of something.
IN_WORD = 1
IN_NUMBER = 2
BETWEEN_LETTER_AND_DIGIT = 4
ALL_CUTS = 7

# A JSON number is read by states. Each has the classes that may follow, with their next states.
_START = 0
_SIGNED = 1
_WHOLE = 2
_AFTER_POINT = 3
_FRACTION = 4
_AFTER_EXPONENT = 5
_SIGNED_EXPONENT = 6
_POWER = 7
NO_NUMBER = 8
_NEXT_STATES = {
    _START: {MINUS: _SIGNED, DIGITS: _WHOLE},
    _SIGNED: {DIGITS: _WHOLE},
    _WHOLE: {DIGITS: _WHOLE, POINT: _AFTER_POINT, EXPONENT: _AFTER_EXPONENT},
    _AFTER_POINT: {DIGITS: _FRACTION},
    _FRACTION: {DIGITS: _FRACTION, EXPONENT: _AFTER_EXPONENT},
    _AFTER_EXPONENT: {DIGITS: _POWER, MINUS: _SIGNED_EXPONENT, PLUS: _SIGNED_EXPONENT},
    _SIGNED_EXPONENT: {DIGITS: _POWER},
    _POWER: {DIGITS: _POWER},
    NO_NUMBER: {},
}
# This is indexed by state * CLASS_COUNT + class.
NEXT_NUMBER_STATE = np.array(
    [row.get(each, NO_NUMBER) for row in _NEXT_STATES.values() for each in range(CLASS_COUNT)],
    np.int32,
)
IS_WHOLE_NUMBER_READ = np.isin(list(_NEXT_STATES), (_WHOLE, _FRACTION, _POWER))


def number_state_of(classes: np.ndarray) -> int:
    """Returns the state after reading tokens of these classes as a number."""
    state = _START
    for each in classes.tolist():
        state = _NEXT_STATES[state].get(each, NO_NUMBER)
    return state


def classes_of(tokenizer: Tokenizer) -> np.ndarray:
    """Returns the class of each token up to the first phrase, which stands for all later ones."""
    classes = np.full(tokenizer.first_phrase + 1, OTHER, np.int32)
    classes[: tokenizer.size] = [_class_of(spelling) for spelling in tokenizer.spellings]
    for byte in range(256):
        classes[tokenizer.first_mark + byte] = _class_of(bytes([byte]))
    return classes


def _class_of(spelling: bytes) -> int:
    if spelling.isdigit():
        return DIGITS
    if spelling and spelling[0] in _LATER_BYTES:
        return LATER_BYTE
    if len(spelling) == 1 and spelling[0] in _FIRST_BYTES_OF_LETTERS:
        return LETTERS
    text = spelling.decode(errors="replace")
    if text in _CLASS_BY_SPELLING:
        return _CLASS_BY_SPELLING[text]
    return LETTERS if text and unicodedata.category(text[0])[0] in "LM" else OTHER


def cuts_of(classes: Any, is_glued: Any, arrays: Any = np) -> Any:
    """Returns the kind of cut before each token of a text, or 0. `arrays` is NumPy or JAX's."""

    def of_previous(flags: Any) -> Any:
        return arrays.concatenate([arrays.zeros(1, bool), flags[:-1]])

    def of_next(flags: Any) -> Any:
        return arrays.concatenate([flags[1:], arrays.zeros(1, bool)])

    is_letter = (classes == LETTERS) | (classes == EXPONENT)
    is_digit = classes == DIGITS
    is_later_byte = classes == LATER_BYTE
    for _ in range(2):  # A letter has up to two later bytes.
        is_letter |= is_later_byte & of_previous(is_letter)
    follows_letter = is_glued & of_previous(is_letter)
    follows_digit = is_glued & of_previous(is_digit)
    is_separator = (classes == POINT) | (classes == SEPARATOR)
    joins_digits = is_separator & follows_digit & of_next(is_glued & is_digit)

    in_word = (is_letter & follows_letter) | is_later_byte
    in_number = (is_digit & follows_digit) | joins_digits | of_previous(joins_digits)
    is_between = (is_letter & follows_digit) | (is_digit & follows_letter)
    return IN_WORD * in_word + IN_NUMBER * in_number + BETWEEN_LETTER_AND_DIGIT * is_between
