"""A code is a token with its form: its case, and whether a space stands before it.

The form is in the bits above the token's, so a token by itself is the code of its first form.
The functions take numbers or arrays.
"""

from typing import TypeVar

T = TypeVar("T")

AS_IS, CAPITAL, UPPER = range(3)
GLUED = 3  # added to the case, where no space stands before the token
FORMS = 6
_SHIFT, _FORM_BITS = 24, 0b111


def code_of(token: T, form: T | int) -> T:
    return token | form << _SHIFT  # type: ignore[operator, return-value]


def token_of(code: T) -> T:
    return code & ~(_FORM_BITS << _SHIFT)  # type: ignore[operator, return-value]


def form_of(code: T) -> T:
    return code >> _SHIFT & _FORM_BITS  # type: ignore[operator, return-value]
