"""A code is a token with its form: its case, and whether a space stands before it.

The form is in the bits above the token's, so a token by itself is the code of its first form.
The functions take numbers or arrays. These are the six forms of the token "cat":

    0 " cat"    1 " Cat"    2 " CAT"    3 "cat"    4 "Cat"    5 "CAT"
"""

from typing import TypeVar

Integers = TypeVar("Integers")  # an int, or an array of NumPy or JAX

# The cases.
AS_IS = 0
CAPITAL = 1
UPPER = 2

GLUED = 3  # is added to the case where no space stands before the token
FORMS = 6

_FORM_SHIFT = 24
_FORM_MASK = 0b111


def code_of(token: Integers, form: Integers | int) -> Integers:
    return token | (form << _FORM_SHIFT)  # type: ignore[operator, return-value]


def token_of(code: Integers) -> Integers:
    return code & ~(_FORM_MASK << _FORM_SHIFT)  # type: ignore[operator, return-value]


def form_of(code: Integers) -> Integers:
    return (code >> _FORM_SHIFT) & _FORM_MASK  # type: ignore[operator, return-value]
