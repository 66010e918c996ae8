"""A split's texts as token ids, packed so that millions of them fit in memory."""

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

_CHARACTERS_AT_ONCE = 1_000_000  # The tokeniser needs some hundred bytes for each token.


class Column:
    """The token ids of many texts, in one array."""

    def __init__(self, codec: Codec, is_target: bool) -> None:
        self._codec, self._is_target = codec, is_target
        most, keep_end = codec.positions, codec.keeps_source_end and not is_target
        self._kept = slice(-most, None) if keep_end else slice(most)  # No limit can be higher.
        self._ids, self._ends = array.array("i"), array.array("q", [0])
        self._lengths = array.array("q")
        self.unknown = 0  # tokens

    def extend(self, texts: list[str], encode: Callable[[list[str]], list[list[int]]]) -> None:
        parts = [self._codec.clipped(text, self._is_target) for text in texts]
        for text, part, ids in zip(texts, parts, encode(parts), strict=True):
            self._append(ids, len(ids) * len(text) // max(len(part), 1))
            self.unknown += ids.count(self._codec.tokenizer.unknown)

    @property
    def lengths(self) -> np.ndarray:
        """Of the whole texts, without special tokens. That of a very long one is an estimate."""
        return np.asarray(self._lengths)

    def distinct(self) -> np.ndarray:
        """Without the reserved tokens of fixed answers."""
        return np.flatnonzero(np.bincount(self._tokens[self._tokens >= 0]))

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        codes = np.array(self._ids, np.int32)
        return np.where(codes < 0, codes, token_of(codes))

    def tokens(self, index: int) -> list[int]:
        """Without their forms."""
        return list(self._tokens[self._ends[index] : self._ends[index + 1]].tolist())

    def remade(self, rows: Iterable[int], ids_of: Callable[[int], list[int]]) -> "Column":
        """With only these rows, and other ids for each."""
        column = Column(self._codec, self._is_target)
        column.unknown = self.unknown
        for row in rows:
            ids, kept = ids_of(row), self._ends[row + 1] - self._ends[row]
            column._append(ids, self._lengths[row] + len(ids) - kept)
        return column

    def _append(self, ids: list[int], length: int) -> None:
        self._lengths.append(length)
        self._ids.extend(ids[self._kept])
        self._ends.append(len(self._ids))

    def ids(self, index: int) -> list[int]:
        return self._ids[self._ends[index] : self._ends[index + 1]].tolist()


class Framed(Sequence[list[int]]):
    """A column as the model sees it: cut, and with its special tokens."""

    def __init__(self, column: Column, frame: Callable[[list[int]], Encoded]) -> None:
        self._column, self._frame = column, frame

    def __len__(self) -> int:
        return len(self._column.lengths)

    def __getitem__(self, index: Any) -> Any:
        return self._frame(self._column.ids(index)).ids

    @functools.cached_property
    def cut(self) -> int:
        """How many texts are too long."""
        lengths, counts = np.unique(self._column.lengths, return_counts=True)
        return int(sum(counts[[self._frame([0] * length).was_cut for length in lengths]]))


class Corpus(NamedTuple):
    sources: Column
    targets: Column

    def only(self, rows: np.ndarray) -> "Corpus":
        if len(rows) == len(self.sources.lengths):
            return self
        return Corpus(*(column.remade(rows, column.ids) for column in self))

    def writable(self, codec: Codec) -> "Corpus":
        """With targets as this codec's head can write them."""

        def target(row: int) -> list[int]:
            return codec.writable(codec.as_source(self.sources.ids(row)).ids, self.targets.ids(row))

        return Corpus(self.sources, self.targets.remade(range(len(self.sources.lengths)), target))


class FramedCorpus(NamedTuple):
    whole: Corpus
    sources: Framed
    targets: Framed


def framed(corpus: Corpus, codec: Codec) -> FramedCorpus:
    sources, targets = (
        Framed(corpus.sources, codec.as_source),
        Framed(corpus.targets, codec.as_target),
    )
    return FramedCorpus(corpus, sources, targets)


def tokenize(rows: list[Example], codec: Codec) -> Corpus:
    corpus = Corpus(Column(codec, is_target=False), Column(codec, is_target=True))
    sizes = np.cumsum([len(row.source) + len(row.target or "") for row in rows])
    ends = np.searchsorted(sizes, np.arange(0, sizes[-1], _CHARACTERS_AT_ONCE)[1:])
    with log.progress(desc="tokenise", unit=" rows", total=len(rows), leave=False, delay=1) as bar:
        for start, end in itertools.pairwise([0, *ends, len(rows)]):
            sources = [row.source for row in rows[start:end]]
            corpus.sources.extend(sources, codec.source_tokens)
            encode = functools.partial(codec.encode_targets, sources)
            corpus.targets.extend(references(rows[start:end]), encode)
            bar.update(end - start)
    return corpus
