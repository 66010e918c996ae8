"""Lists the first and the last characters of every token, each as a token of its own."""

import functools

import numpy as np

from bison_jax.text.tokenizer import Tokenizer

_PLACES_AT_EACH_END = 4
PLACES = 2 * _PLACES_AT_EACH_END
NO_CHARACTER = -1


def characters_of(tokenizer: Tokenizer, size: int) -> np.ndarray:
    """Returns [size, places]. For "pdf" those are p d f - from the start, and f d p - from the end.

    The special and the added tokens have no characters.
    """

    @functools.cache
    def token_of(character: str) -> int:
        tokens = tokenizer.encode_word(character)
        return tokens[-1] if tokens and tokens[-1] != tokenizer.unknown else NO_CHARACTER

    def places_of(text: str) -> list[int]:
        tokens = [token_of(character) for character in text[:_PLACES_AT_EACH_END]]
        return tokens + [NO_CHARACTER] * (_PLACES_AT_EACH_END - len(tokens))

    texts = [spelling.decode(errors="ignore") for spelling in tokenizer.spellings]
    table = np.full((size, PLACES), NO_CHARACTER, np.int32)
    table[: len(texts)] = [places_of(text) + places_of(text[::-1]) for text in texts]
    table[list(tokenizer.special)] = NO_CHARACTER
    return table
