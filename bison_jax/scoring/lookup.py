"""The retrieval baseline replies as the training source that is nearest by TF-IDF cosine did.

The training rows stream past twice. Memory grows with their vocabulary, but not with their number.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.runtime import log
from bison_jax.text.tokenizer import basic_tokens

_CHUNK_SIZE = 2048  # This many training rows are compared with as many queries at a time.

ReadTrainingRows = Callable[
    [], Iterable[Example]
]  # Each call reads the training rows from their start.
_Document = list[str]  # the tokens of a source


class Nearest(NamedTuple):
    """Holds, for each query, the nearest training row's target and the cosine with its source."""

    replies: list[str]
    cosines: np.ndarray


@dataclass(frozen=True)
class _TfIdf:
    """Turns documents into vectors. A token weighs its count × ln(N / (1 + document frequency))."""

    document_count: int  # N, of the training rows
    document_frequencies: collections.Counter[str]
    # Only the queries' tokens have columns, since no other token adds to a dot product.
    columns: dict[str, int]

    def vectors(self, documents: list[_Document]) -> scipy.sparse.csr_array:
        """Returns a row for each document, scaled to unit length over all of its tokens."""
        values: list[float] = []
        indices: list[int] = []
        row_offsets = [0]
        for document in documents:
            weights = self._weights(document)
            norm = math.hypot(*weights.values()) or 1
            query_tokens = sorted(weights.keys() & self.columns.keys())
            values += [weights[token] / norm for token in query_tokens]
            indices += [self.columns[token] for token in query_tokens]
            row_offsets.append(len(values))
        # The spare column keeps the matrix from being empty where no query has a token.
        shape = (len(documents), len(self.columns) + 1)
        return scipy.sparse.csr_array((values, indices, row_offsets), shape)

    def _weights(self, document: _Document) -> dict[str, float]:
        return {
            token: count * math.log(self.document_count / (1 + self.document_frequencies[token]))
            for token, count in collections.Counter(document).items()
        }


class Neighbours:
    """Finds the sources that are nearest to a query, among some that fit in memory."""

    def __init__(self, sources: Sequence[str]) -> None:
        documents = _tokenize(sources)
        frequencies = collections.Counter(token for tokens in documents for token in set(tokens))
        columns = {token: column for column, token in enumerate(frequencies)}
        self._tf_idf = _TfIdf(len(documents) + 1, frequencies, columns)
        self._vectors = self._tf_idf.vectors(documents).T.tocsr()  # [tokens, sources]

    def nearest(self, query: str, count: int) -> list[int]:
        """Returns their indices, the nearest first."""
        (cosines,) = (self._tf_idf.vectors(_tokenize([query])) @ self._vectors).toarray()
        return np.argsort(-cosines, kind="stable")[:count].tolist()


def nearest(train: ReadTrainingRows, queries: Sequence[str]) -> Nearest:
    """Finds the training row whose source is nearest to each query. Of equals, the first wins."""
    # 1. Count the documents that each token occurs in.
    document_count = 0
    document_frequencies: collections.Counter[str] = collections.Counter()
    for _, documents in _read_chunks(train, None):
        document_count += len(documents)
        for document in documents:
            document_frequencies.update(set(document))
    if document_count == 0:
        raise UserError("The training file has no rows with a target. Check --train.")

    # 2. Turn the queries into vectors, a chunk at a time.
    query_documents = _tokenize(queries)
    query_tokens = dict.fromkeys(itertools.chain.from_iterable(query_documents))
    columns = {token: column for column, token in enumerate(query_tokens)}
    tf_idf = _TfIdf(document_count, document_frequencies, columns)
    query_chunks = {
        start: tf_idf.vectors(query_documents[start : start + _CHUNK_SIZE])
        for start in range(0, len(query_documents), _CHUNK_SIZE)
    }

    # 3. Compare each chunk of training rows with each chunk of queries, and keep the best so far.
    replies = [""] * len(queries)
    best_cosines = np.full(len(queries), -1.0)
    for rows, documents in _read_chunks(train, document_count):
        row_vectors = tf_idf.vectors(documents).T.tocsr()  # [tokens, rows]
        for start, query_vectors in query_chunks.items():
            cosines = (query_vectors @ row_vectors).toarray()  # [queries, rows]
            nearest_rows = cosines.argmax(axis=1)
            highest = cosines.max(axis=1)
            is_better = highest > best_cosines[start : start + _CHUNK_SIZE]
            for index in np.flatnonzero(is_better):
                replies[start + index] = rows[nearest_rows[index]].target or ""
                best_cosines[start + index] = highest[index]
    return Nearest(replies, best_cosines)


def _read_chunks(
    train: ReadTrainingRows, total: int | None
) -> Iterator[tuple[list[Example], list[_Document]]]:
    """Yields chunks of the training rows that have a target, each with its sources' tokens.

    `total` is the number of such rows, for the progress bar.
    """
    usable_rows = (row for row in train() if row.target and row.target.strip())
    rows = iter(log.progress(usable_rows, "lookup", total, leave=False, unit=" rows", delay=2))
    while chunk := list(itertools.islice(rows, _CHUNK_SIZE)):
        yield chunk, _tokenize([row.source for row in chunk])


def _tokenize(texts: Sequence[str]) -> list[_Document]:
    return [text.split() for text in basic_tokens(texts)]
