"""Holds a split's texts as token ids, packed so that millions of them fit in memory."""

import array
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bison_jax.codec import Codec
from bison_jax.data.examples import Example, references
from bison_jax.runtime import log
from bison_jax.text.codes import token_of
from bison_jax.text.tokenizer import Encoded

_CHARACTERS_PER_CHUNK = 1_000_000  # The tokeniser needs some hundred bytes for each token.


class Column:
    """Holds the ids of many sources, or of many targets, in one array.

    The texts [5, 6, 7] and [8] are stored as the ids [5, 6, 7, 8] with the offsets [0, 3, 4].
    """

    def __init__(self, codec: Codec, is_target: bool) -> None:
        self._codec = codec
        self._is_target = is_target
        # No limit on a text can exceed the encoder's positions, so no more ids are stored.
        if codec.keeps_source_end and not is_target:
            self._stored_part = slice(-codec.positions, None)
        else:
            self._stored_part = slice(codec.positions)
        self._ids = array.array("i")
        self._offsets = array.array("q", [0])
        self._lengths = array.array("q")
        self.unknown = 0  # how many of the tokens are the unknown token

    def extend(self, texts: list[str], encode: Callable[[list[str]], list[list[int]]]) -> None:
        """Encodes the texts, and appends their ids."""
        clipped_texts = [self._codec.clipped(text, self._is_target) for text in texts]
        for text, clipped, ids in zip(texts, clipped_texts, encode(clipped_texts), strict=True):
            # Only a part of a very long text is encoded, so its length is extrapolated.
            whole_length = len(ids) * len(text) // max(len(clipped), 1)
            self._append(ids, whole_length)
            self.unknown += ids.count(self._codec.tokenizer.unknown)

    @property
    def lengths(self) -> np.ndarray:
        """Returns the length of each whole text, without special tokens.

        The length of a very long text is an estimate.
        """
        return np.asarray(self._lengths)

    def ids(self, row: int) -> list[int]:
        """Returns a text's tokens, each with its form."""
        return self._ids[self._offsets[row] : self._offsets[row + 1]].tolist()

    def tokens(self, row: int) -> list[int]:
        """Returns a text's tokens without their forms."""
        return list(self._tokens[self._offsets[row] : self._offsets[row + 1]].tolist())

    def distinct(self) -> np.ndarray:
        """Returns the tokens that occur, without the negative ids that stand for fixed answers."""
        counts = np.bincount(self._tokens[self._tokens >= 0])
        return np.flatnonzero(counts)

    def rebuilt(self, rows: Iterable[int], new_ids: Callable[[int], list[int]]) -> "Column":
        """Returns a column that has only these rows, with `new_ids(row)` as the ids of each."""
        column = Column(self._codec, self._is_target)
        column.unknown = self.unknown
        for row in rows:
            ids = new_ids(row)
            stored_length = self._offsets[row + 1] - self._offsets[row]
            unstored_length = self._lengths[row] - stored_length
            column._append(ids, len(ids) + unstored_length)
        return column

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        codes = np.array(self._ids, np.int32)
        return np.where(codes < 0, codes, token_of(codes))

    def _append(self, ids: list[int], whole_length: int) -> None:
        self._lengths.append(whole_length)
        self._ids.extend(ids[self._stored_part])
        self._offsets.append(len(self._ids))


class Framed(Sequence[list[int]]):
    """Presents a column as the model sees it: cut to its limit, and with the special tokens."""

    def __init__(self, column: Column, frame: Callable[[list[int]], Encoded]) -> None:
        self._column = column
        self._frame = frame

    def __len__(self) -> int:
        return len(self._column.lengths)

    def __getitem__(self, row: Any) -> Any:
        return self._frame(self._column.ids(row)).ids

    @functools.cached_property
    def cut(self) -> int:
        """Counts the texts that are too long."""
        # Only the length decides whether a text is cut, so a dummy text stands for each length.
        lengths, counts = np.unique(self._column.lengths, return_counts=True)
        is_cut = [self._frame([0] * length).was_cut for length in lengths]
        return int(sum(counts[is_cut]))


class Corpus(NamedTuple):
    """Holds the sources and the targets of a split."""

    sources: Column
    targets: Column

    @property
    def row_count(self) -> int:
        return len(self.sources.lengths)

    def only(self, rows: np.ndarray) -> "Corpus":
        """Returns the corpus of these rows, or itself if they are as many as its own."""
        if len(rows) == self.row_count:
            return self
        return Corpus(
            self.sources.rebuilt(rows, self.sources.ids),
            self.targets.rebuilt(rows, self.targets.ids),
        )

    def respelled(self, codec: Codec) -> "Corpus":
        """Returns the corpus with its targets spelt so that this codec's head can write them."""

        def respelled_target(row: int) -> list[int]:
            source = codec.as_source(self.sources.ids(row))
            return codec.respelled(source.ids, self.targets.ids(row))

        return Corpus(self.sources, self.targets.rebuilt(range(self.row_count), respelled_target))


class FramedCorpus(NamedTuple):
    """Holds a corpus, and both its columns as the model sees them."""

    whole: Corpus
    sources: Framed
    targets: Framed


def framed(corpus: Corpus, codec: Codec) -> FramedCorpus:
    sources = Framed(corpus.sources, codec.as_source)
    targets = Framed(corpus.targets, codec.as_target)
    return FramedCorpus(corpus, sources, targets)


def tokenize(rows: list[Example], codec: Codec) -> Corpus:
    """Encodes the examples chunk by chunk, which bounds the tokeniser's memory."""
    corpus = Corpus(Column(codec, is_target=False), Column(codec, is_target=True))
    boundaries = _chunk_boundaries(rows)
    with log.progress(desc="tokenise", unit=" rows", total=len(rows), leave=False, delay=1) as bar:
        for start, end in itertools.pairwise(boundaries):
            chunk = rows[start:end]
            sources = [row.source for row in chunk]
            encode_targets = functools.partial(codec.encode_targets, sources)
            corpus.sources.extend(sources, codec.source_tokens)
            corpus.targets.extend(references(chunk), encode_targets)
            bar.update(len(chunk))
    return corpus


def _chunk_boundaries(rows: list[Example]) -> list[int]:
    """Returns the index at which each chunk starts, and lastly the number of rows."""
    row_ends = np.cumsum([len(row.source) + len(row.target or "") for row in rows])
    chunk_ends = np.arange(_CHARACTERS_PER_CHUNK, row_ends[-1], _CHARACTERS_PER_CHUNK)
    return [0, *np.searchsorted(row_ends, chunk_ends).tolist(), len(rows)]
