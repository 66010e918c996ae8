"""The retrieval baseline: the reply of the training source that is nearest by TF-IDF cosine.

The training rows stream past twice. Memory grows with their vocabulary, but not with their number.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.runtime import log
from bison_jax.text.tokenizer import basic_tokens

_AT_ONCE = 2048  # training rows, and as many queries

Train = Callable[[], Iterable[Example]]  # reads the rows afresh


class Nearest(NamedTuple):
    replies: list[str]
    cosines: np.ndarray


def nearest(train: Train, queries: Sequence[str]) -> Nearest:
    """A token weighs its count times ln(N / (1 + document frequency)). Of equals the first wins."""
    frequencies, size = collections.Counter[str](), 0
    for rows, documents in _chunks(train, None):
        frequencies.update(token for document in documents for token in set(document))
        size += len(rows)
    if not size:
        raise UserError("The training file has no rows with a target. Check --train.")
    asked = [text.split() for text in basic_tokens(queries)]
    columns = {token: i for i, token in enumerate(dict.fromkeys(itertools.chain(*asked)))}

    def vectors(documents: list[list[str]]) -> scipy.sparse.csr_array:
        """Of unit length, less the tokens that no query has."""
        values, indices, ends = list[float](), list[int](), [0]
        for document in documents:
            counts = collections.Counter(document).items()
            weights = {token: n * math.log(size / (1 + frequencies[token])) for token, n in counts}
            norm = math.hypot(*weights.values()) or 1
            shared = sorted(weights.keys() & columns.keys())
            values += [weights[token] / norm for token in shared]
            indices += [columns[token] for token in shared]
            ends.append(len(values))
        return scipy.sparse.csr_array((values, indices, ends), (len(documents), len(columns) + 1))

    blocks = {i: vectors(asked[i : i + _AT_ONCE]) for i in range(0, len(asked), _AT_ONCE)}
    best = Nearest([""] * len(queries), np.full(len(queries), -1.0))
    for rows, documents in _chunks(train, size):
        candidates = vectors(documents).T.tocsr()
        for start, block in blocks.items():
            cosines = (block @ candidates).toarray()
            places, highest = cosines.argmax(axis=1), cosines.max(axis=1)
            for i in np.flatnonzero(highest > best.cosines[start : start + _AT_ONCE]):
                best.replies[start + i] = rows[places[i]].target or ""
                best.cosines[start + i] = highest[i]
    return best


def _chunks(train: Train, size: int | None) -> Iterator[tuple[list[Example], list[list[str]]]]:
    usable = (row for row in train() if row.target and row.target.strip())
    rows = iter(log.progress(usable, "lookup", size, leave=False, unit=" rows", delay=2))
    while chunk := list(itertools.islice(rows, _AT_ONCE)):
        yield chunk, [text.split() for text in basic_tokens([row.source for row in chunk])]
