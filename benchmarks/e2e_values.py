"""How many of an E2E source's values an output states, and how many others it makes up.

Only values that writers repeat word for word are counted, so prices and ratings are not.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_VALUE = re.compile(r"\b(?:name|near|eatType|food|area)\[([^]]+)]")
_GENERIC = "restaurant"  # is said of pubs and coffee shops too


class Counts(NamedTuple):
    stated: float  # percent of the sources' values
    made_up: float  # in a hundred outputs


def known_values(sources: Iterable[str]) -> set[str]:
    return {value.lower() for source in sources for value in _VALUE.findall(source)} - {_GENERIC}


def count(outputs: Sequence[str], sources: Sequence[str], known: set[str]) -> Counts:
    given = stated = made_up = 0
    for output, source in zip(outputs, sources, strict=True):
        own, text = known_values([source]), output.lower()
        # The longest first, so that "Raja Indian Cuisine" does not state "Indian".
        for value in sorted(known | own, key=lambda value: (-len(value), value)):
            text, times = re.subn(rf"\b{re.escape(value)}\b", "|", text)
            if times and value in own:
                stated += 1
            elif times:
                made_up += 1
        given += len(own)
    return Counts(100 * stated / given, 100 * made_up / len(outputs))
